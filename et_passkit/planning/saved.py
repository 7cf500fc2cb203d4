"""A plan as a TOML file: the target, the passes, and every choice that a search has made."""

from __future__ import annotations

import tomllib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean

_KIND, _VERSION = "et-passkit plan", 2
_INTRODUCTION = "For et-passkit lower --plan, or et_passkit.load_plan. It may be edited."


@dataclass(frozen=True)
class SavedLayer:
    """``line`` is a `Location`, as it prints."""

    module: str
    line: str
    preset: str


@dataclass(frozen=True)
class SavedMix:
    """What ``auto`` chose.

    Attributes:
        preset: That of the layers which are not listed.
        holds_out: Every fourth calibration batch was kept for validation.
        weight_levels: The largest code of each weight that was rounded with compensation.
    """

    preset: str
    holds_out: bool = False
    layers: tuple[SavedLayer, ...] = ()
    weight_levels: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if wrong := [name for name, levels in self.weight_levels.items() if levels < 1]:
            raise ValueError(f"it gives {wrong[0]} no levels, where it needs 1 or more")


@dataclass(frozen=True)
class SavedMethod:
    """What the plan was made for. What is left out is not compared."""

    inputs: tuple[str, ...] | None = None
    weights: int | None = None
    mix: SavedMix | None = None
    feedback: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class SavedData:
    """Calibration data that lies in files. A path may begin with ``METHOD=``."""

    calibration: tuple[str, ...] = ()
    reader: str | None = None
    reader_options: dict[str, Any] = field(default_factory=dict)

    def paths_for(self, method: str) -> list[Path]:
        return [path for name, path in map(of_method, self.calibration) if name in ("", method)]

    def moved(self, move: Callable[[str], Any]) -> SavedData:
        pairs = map(of_method, self.calibration)
        return replace(self, calibration=tuple(f"{n and n + '='}{move(str(p))}" for n, p in pairs))


def of_method(text: str) -> tuple[str, Path]:
    """Read ``[METHOD=]PATH``. The method is empty if there is none."""
    method, equals, rest = text.partition("=")
    is_named = equals and method.strip().isidentifier() and not Path(text).exists()
    return (method.strip(), Path(rest).expanduser()) if is_named else ("", Path(text))


@dataclass(frozen=True, kw_only=True)
class SavedPlan:
    """``plugins`` has the version of each distribution that gave a pass."""

    target: str
    quantizer: str | None = None
    quantized_io: bool = False
    camera: bool = False
    simulator: str | None = None
    cost_model: str | None = None
    overrides: dict[str, str] = field(default_factory=dict)
    methods: dict[str, SavedMethod] = field(default_factory=dict)
    fallbacks: tuple[str, ...] = ()
    passes: tuple[str, ...] | None = None
    disable: tuple[str, ...] = ()
    target_options: dict[str, Any] = field(default_factory=dict)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    data: SavedData = field(default_factory=SavedData)
    plugins: dict[str, str] = field(default_factory=dict)

    def to_toml(self) -> str:
        import tomlkit

        fields = {"format": _KIND, "version": _VERSION, "target": self.target}
        fields |= _without_empty(asdict(self))
        fields["passes"] = tomlkit.item(list(self.passes or ())).multiline(True)
        return f"# {_INTRODUCTION}\n{tomlkit.dumps(fields)}"

    @classmethod
    def read(cls, path: Path) -> SavedPlan:
        import msgspec

        try:
            data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            advice = "Mend it as UTF-8 TOML" if path.is_file() else "Check the path"
            raise PasskitError(f"The plan {path} cannot be read: {error}. {advice}.") from error
        if data.pop("format", None) != _KIND:
            raise PasskitError(f'{path} is not an {_KIND}: it lacks format = "{_KIND}".')
        if not isinstance(version := data.pop("version", None), int) or version < 1:
            raise PasskitError(f"{path} has version {version!r}. Write version = {_VERSION}.")
        if version > _VERSION:
            raise PasskitError(
                f"{path} has version {version!r}, and this release reads up to {_VERSION}. "
                "Upgrade et-passkit."
            )
        if version == 1 and isinstance(files := data.get("data"), dict):
            files["reader_options"] = {k: v for k in ("mean", "std") if (v := files.pop(k, None))}
        try:
            saved = msgspec.convert(data, cls)
            _reject_unknown(data, asdict(saved))
        except msgspec.ValidationError as error:
            raise PasskitError(f"The plan {path} is wrong: {error}. Mend it.") from error
        return saved


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    """A pass's options stay whole, since an empty list there is a setting."""
    pruned = {
        key: _without_empty(item) if isinstance(item, dict) and key != "options" else item
        for key, item in fields.items()
    }
    return {key: item for key, item in pruned.items() if item not in (None, (), [], {})}


def _reject_unknown(given: dict[str, Any], read: dict[str, Any]) -> None:
    """A misspelt key would otherwise leave its setting at the default, unnoticed."""
    import msgspec

    for key, item in given.items():
        if key not in read:
            hint = did_you_mean(key.casefold(), read).removesuffix("?")
            raise msgspec.ValidationError(f"it has no key {key!r}" + (hint and f".{hint}"))
        if isinstance(item, dict):
            _reject_unknown(item, read[key])
