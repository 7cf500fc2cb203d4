"""Find the installed plugins. Each has a pluggy manager of its own, so a fault stays with it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import importlib_metadata
import pluggy
from packaging.specifiers import SpecifierSet

from et_passkit.contracts import hookspecs
from et_passkit.contracts.errors import PasskitError, describe, did_you_mean
from et_passkit.contracts.parts import Part, Preset
from et_passkit.contracts.spec import CORE, Context, PassSpec, canonical
from et_passkit.contracts.step import Step
from et_passkit.contracts.target import Target
from et_passkit.contracts.version import VERSION

HOST = "et-passkit"
# packaging.requirements would read this too, but importing it doubles the time of a plan.
_HOST_REQUIREMENT = re.compile(
    r"et[-_.]passkit\s*(\[.*\])?\s*\(?(?P<versions>[<>=!~][^;)]*)\)?\s*", re.IGNORECASE
)


@dataclass
class Plugin:
    """One entry point. If it could not be loaded, every hook call raises the reason."""

    name: str
    distribution: str
    version: str
    _manager: pluggy.PluginManager | BaseException

    def __str__(self) -> str:
        return f"{self.distribution} {self.version}"

    def steps(self, context: Context) -> list[Step]:
        found = []
        for stage, hook in hookspecs.STAGE_HOOKS.items():
            for spec in self._call(hook, context, _as_specs) or ():
                if spec.namespace == CORE and self.distribution != HOST:
                    raise self._fault(
                        f"it declares {spec.name}, but the namespace {CORE!r} is the host's"
                    )
                found.append(Step(spec, stage, self.distribution, self.version))
        return found

    def parts(self, context: Context) -> list[Part | Preset]:
        return self._call("declare_parts", context, _as_parts) or []

    def target(self, context: Context | None = None) -> Target | None:
        return self._call("declare_target", context or Context(self.name), _as_target)

    def core_passes(self, context: Context) -> Mapping[str, Mapping[str, Any]]:
        return self._call("use_core_passes", context, dict) or {}

    def _call(self, hook: str, context: Context, convert: Any) -> Any:
        if isinstance(self._manager, BaseException):
            raise self._fault(describe(self._manager)) from self._manager
        try:
            results = getattr(self._manager.hook, hook)(context=context)
            return convert(results[0]) if results else None
        except Exception as error:
            raise self._fault(f"its hook {hook} failed: {describe(error)}") from error

    def _fault(self, cause: str) -> PasskitError:
        return PasskitError(
            f"The plugin {self.name!r} of {self} cannot be used: {cause.rstrip('.')}. "
            f"Repair, upgrade or uninstall {self.distribution}."
        )


def discover() -> list[Plugin]:
    """Every plugin in the entry-point group, in an order that ignores installation order."""
    plugins = map(load, importlib_metadata.entry_points(group=hookspecs.PROJECT))
    return sorted(plugins, key=lambda plugin: (plugin.name, plugin.distribution))


def load(entry: importlib_metadata.EntryPoint) -> Plugin:
    assert entry.dist is not None
    metadata = entry.dist.metadata
    identity = canonical(entry.name), metadata["Name"], metadata["Version"]
    try:
        _require_this_host(metadata.get_all("Requires-Dist") or [])
        return Plugin(*identity, _register(entry.load()))
    except (Exception, SystemExit) as error:  # An SDK may exit when it finds no licence.
        return Plugin(*identity, error)


def _require_this_host(requirements: list[str]) -> None:
    """Before the import, which would fail obscurely."""
    for wanted in filter(None, map(_HOST_REQUIREMENT.fullmatch, requirements)):
        if not SpecifierSet(wanted["versions"]).contains(VERSION, prereleases=True):
            raise PasskitError(
                f"it needs {HOST}{wanted['versions']}, and {VERSION} is installed. Upgrade {HOST}"
            )


def _register(module: object) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    known = set(vars(manager.hook))
    manager.register(module)
    for name, hook in vars(manager.hook).items():
        if name not in known and not all(impl.optionalhook for impl in hook.get_hookimpls()):
            advice = did_you_mean(name, known) or f" It may need a newer {HOST}."
            raise PasskitError(f"there is no hook named {name!r}.{advice}")
    for name in sorted(known):
        if callable(getattr(module, name, None)) and not vars(manager.hook)[name].get_hookimpls():
            raise PasskitError(f"its function {name} lacks the decorator @hookimpl")
    return manager


def _listed(kind: Any, advice: str, result: Any) -> list[Any]:
    items = [result] if isinstance(result, kind) else list(result)
    if wrong := [item for item in items if not isinstance(item, kind)]:
        raise PasskitError(f"it gave {wrong[0]!r}; {advice}")
    return items


_as_specs = partial(_listed, PassSpec, "wrap each pass in a PassSpec")
_as_parts = partial(_listed, Part | Preset, "wrap each part in a Part or a Preset")


def _as_target(result: Any) -> Target:
    if not isinstance(result, Target):
        raise PasskitError(f"it gave {result!r} instead of a Target")
    return result
