"""The public surface as data. As a script, prints it for ``tests/stored/surface-VERSION.json``."""

import dataclasses
import importlib
import inspect
import json
import re
import typing

import typer

import et_passkit
from et_passkit.cli import app

MODULES = (
    "et_passkit",
    "et_passkit.calibration",
    "et_passkit.engine",
    "et_passkit.layout",
    "et_passkit.testing",
)
TARGETS = ("arm", "qualcomm", "samsung", "xnnpack")


def public_objects():
    for name in MODULES:
        module = importlib.import_module(name)
        yield from ((f"{name}.{item}", getattr(module, item)) for item in module.__all__)


def is_ours(item):
    return getattr(item, "__module__", "").startswith("et_passkit")


def members(cls):
    """The public attributes that our own classes in the ancestry define."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        found |= dict.fromkeys(vars(base).get("__annotations__", ())) | vars(base)
    return {name: item for name, item in found.items() if not name.startswith("_")}


def parameters(function):
    """Each as its name, behind "*" if only a keyword can give it, and before "=" if optional."""
    prefixes = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "*..."}
    return [
        prefixes.get(parameter.kind.name, "") + name + "=" * (parameter.default is not empty)
        for name, parameter in inspect.signature(function).parameters.items()
        for empty in [parameter.empty]
    ]


def describe(item):
    item = getattr(item, "__func__", item)
    is_function = inspect.isfunction(item)
    is_class = inspect.isclass(item) and is_ours(item) and inspect.isfunction(item.__init__)
    return " ".join(parameters(item)) if is_function or is_class else ""


def surface():
    """Maps each promised name to its parameters, if it has any."""
    found = {}
    for name, item in public_objects():
        found[name] = describe(item)
        if inspect.isclass(item) and is_ours(item):
            found |= {f"{name}.{key}": describe(member) for key, member in members(item).items()}
    for target in TARGETS:
        plan = et_passkit.plan(target)
        for step in (*plan.steps, *plan.off):
            found[f"pass {step.name}"] = " ".join(f"*{option}=" for option in step.spec.options)
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for option in command.params for flag in option.opts + option.secondary_opts)
        found[f"command {name}"] = " ".join(f"*{f}=" if f[0] == "-" else f for f in flags)
    return dict(sorted(found.items()))


def breaks(released, current):
    """Why calls written for one surface may fail on another."""
    found = [f"{name} is gone" for name in released if name not in current]
    for name in released.keys() & current.keys():
        old, new = released[name].split(), current[name].split()
        if old or new:
            found += [f"{name}: {problem}" for problem in _call_breaks(old, new)]
    return sorted(found)


def unannounced(released, current, changelog):
    """The breaks that no code span of a changelog names. A changed call is named with brackets."""
    spans = re.findall(r"`([\w.]+)(\(?)[^`]*`", changelog)

    def is_named(name, as_call=False):
        dotted = "." + name.replace(" ", ".")
        return any(dotted.endswith(f".{span}") and (call or not as_call) for span, call in spans)

    def is_announced(problem):
        name, is_changed, _ = problem.removesuffix(" is gone").partition(":")
        if is_changed:
            return is_named(name, as_call=" " not in name)
        parent = name.rpartition(".")[0]
        has_lost_parent = not any(known.startswith(parent) for known in current)
        return is_named(name) or (has_lost_parent and is_announced(parent))

    return [problem for problem in breaks(released, current) if not is_announced(problem)]


def _call_breaks(old, new):
    def bare(parameter):
        return parameter.lstrip("*").rstrip("=")

    now = {bare(parameter): parameter for parameter in new}
    for position, parameter in enumerate(old):
        name = bare(parameter)
        if name not in now:
            yield f"{name} is gone"
        elif parameter[0] != "*" and new[position : position + 1] not in ([name], [f"{name}="]):
            yield f"{name} has moved"
        elif parameter.endswith("=") and not now[name].endswith("="):
            yield f"{name} is no longer optional"
    for name in now.keys() - set(map(bare, old)):
        if not now[name].endswith("=") and not name.startswith("..."):
            yield f"{name} is new and required"


def returned_classes(item):
    """Our classes in the return type of a function, or in the attributes of a class."""
    if inspect.isclass(item):
        hints = [_hints(item).get(name) for name in members(item)]
        functions = (getattr(member, "fget", member) for member in members(item).values())
    else:
        hints, functions = [], [item]
    functions = (getattr(function, "__func__", function) for function in functions)
    hints += [_hints(function).get("return") for function in filter(inspect.isfunction, functions)]
    while hints:
        hint = hints.pop()
        hints += typing.get_args(hint)
        if inspect.isclass(hint) and is_ours(hint):
            yield hint


class _Anything(dict):
    """Stands in for the names that a module imports only for type checkers."""

    def __init__(self, item):
        self.known = vars(inspect.getmodule(item)) | vars(importlib.import_module("builtins"))

    def __missing__(self, name):
        return self.known.get(name) or getattr(et_passkit, name, typing.Any)


def _hints(item):
    owners = filter(is_ours, reversed(item.__mro__)) if inspect.isclass(item) else [item]
    return {
        name: eval(hint, {}, _Anything(owner)) if isinstance(hint, str) else hint
        for owner in owners
        for name, hint in inspect.get_annotations(owner).items()
        if hint is not dataclasses.KW_ONLY
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
