"""The user's choice of a preset for some modules, by name or by type."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch.fx import Node

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import FLOAT, canonical
from et_passkit.engine.program import Program
from et_passkit.planning.parts import Parts
from et_passkit.quantization.layers import nearest_located


@dataclass(frozen=True)
class Override:
    """``key`` is as the user gave it, and ``paths`` are those of the modules that it stands for."""

    key: str
    preset: str
    paths: frozenset[str]
    is_by_type: bool


@dataclass(frozen=True)
class Overrides:
    """The innermost module decides. There a name wins over a type, and then the later entry."""

    entries: tuple[Override, ...] = ()

    @classmethod
    def read(cls, given: Any, program: Program, parts: Parts) -> Overrides:
        if not isinstance(given or {}, Mapping):
            raise PasskitError(
                f"overrides is a {type(given).__name__}. Give presets by module name or type, as "
                "in {'encoder.head': 'float', torch.nn.Linear: 'int8'}."
            )
        if not given:
            return cls()
        types = dict(sorted({module for node in program.nodes() for module in _modules(node)}))
        entries = (
            _override(key, parts.preset_name(FLOAT if preset is None else preset), types)
            for key, preset in given.items()
        )
        return cls(tuple(sorted(entries, key=lambda entry: not entry.is_by_type)))

    def at(self, node: Node) -> Override | None:
        if not self.entries:
            return None
        paths = [path for path, _ in _modules(nearest_located(node))]
        found = (e for path in reversed(paths) for e in reversed(self.entries) if path in e.paths)
        return next(found, None)


def _modules(node: Node) -> Iterator[tuple[str, str]]:
    """The path and type of each module around a node, outermost first.

    A container that is never called, such as a ``ModuleList``, is known only by its children.
    """
    outer = ""
    for path, kind in (node.meta.get("nn_module_stack") or {}).values():
        parts = path.split(".")
        parents = (".".join(parts[:count]) for count in range(1, len(parts)))
        yield from ((parent, "") for parent in parents if len(parent) > len(outer))
        yield path, _qualified(kind) if isinstance(kind, type) else kind
        outer = path


def _override(key: Any, preset: str, types: Mapping[str, str]) -> Override:
    if isinstance(key, type):
        kinds = set(map(_qualified, _with_subclasses(key)))
        if paths := frozenset(path for path, kind in types.items() if kind in kinds):
            return Override(key.__name__, preset, paths, True)
    elif not isinstance(key, str):
        raise PasskitError(
            f"A key of overrides is a {type(key).__name__}. Give a module's name, as "
            "named_modules() has it, or its class."
        )
    else:
        for fold in (str.strip, _folded):  # An exact spelling first: `linear` is not `Linear`.
            pattern = fold(key)
            named = frozenset(path for path in types if path and fnmatchcase(fold(path), pattern))
            typed = frozenset(p for p, kind in types.items() if _is_called(fold(kind), pattern))
            if fold is _folded and named and typed and named != typed:
                raise PasskitError(
                    f"The override {key!r} could be the module {min(named)!r} or a type. Write it "
                    "in the letter case of the one that you mean."
                )
            if named or typed:
                return Override(key.strip(), preset, named or typed, not named)
    text = key.__name__ if isinstance(key, type) else key
    classes = sorted({kind.rpartition(".")[2] for kind in types.values()} - {""})
    raise PasskitError(
        f"The override {text!r} names no module that the model calls."
        f"{did_you_mean(text, [*types, *classes])} Give a name as named_modules() has it, or one "
        f"of the types {', '.join(classes)}."
    )


def _is_called(kind: str, name: str) -> bool:
    """``Linear``, ``nn.Linear`` and ``torch.nn.Linear`` all mean torch.nn.modules.linear.Linear."""
    *packages, class_name = name.split(".")
    *modules, own_name = kind.split(".")
    return bool(kind) and class_name == own_name and set(packages) <= set(modules)


def _folded(name: str) -> str:
    return canonical(unicodedata.normalize("NFKC", name))


def _qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _with_subclasses(child)
