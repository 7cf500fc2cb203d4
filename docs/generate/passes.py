"""Each pass: where it runs, its docstring, and the reasons that it gives for a refusal."""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType

import et_passkit
from docs.generate.catalog import families
from docs.generate.markdown import code, prose
from et_passkit.contracts import hookspecs

Plans = Mapping[str, Sequence[et_passkit.Plan]]


def page() -> Iterator[str]:
    plans = {family: list(map(et_passkit.plan, own)) for family, own in families().items()}
    steps = [step for own in plans.values() for plan in own for step in (*plan.steps, *plan.off)]
    yield "# Passes"
    yield (
        "`et-passkit plan TARGET` shows a target's passes in order. A preset may turn more on. "
        "Traits are the words for [the option `when`](layers.md#choose-the-layers)."
    )
    steps.sort(key=lambda step: step.name)
    for namespace, group in itertools.groupby(steps, lambda step: step.spec.namespace):
        yield f"## {namespace}"
        for _, same in itertools.groupby(group, lambda step: step.name):
            yield from _described(list(same), plans)


def _described(steps: Sequence[et_passkit.Step], plans: Plans) -> Iterator[str]:
    spec = steps[0].spec
    stages = [stage for stage in hookspecs.STAGE_HOOKS if any(s.stage == stage for s in steps)]
    facts = {
        "Stage": code(stages),
        "Seam": code(filter(None, [spec.seam])),
        "On for": ", ".join(_on_for(spec.name, plans)) or "no target",
        "Options": code(spec.options),
    }
    notes = {
        "It sees calibration data.": spec.calibrated,
        "It is tunable.": spec.tunable,
        "It approximates.": spec.approximates is not None,
        "It assumes finite values.": spec.assumes_finite,
    }
    yield from (f"### {spec.name}", f"**{spec.summary}.**")
    stated = [f"{label}: {text}." for label, text in facts.items() if text]
    yield " ".join([*stated, *filter(notes.get, notes)])
    cls = type(steps[0].build())
    yield from prose(cls)
    if reasons := list(dict.fromkeys(_reasons(sys.modules[cls.__module__]))):
        yield f"Its reasons for leaving a match alone: {'; '.join(reasons)}."


def _on_for(name: str, plans: Plans) -> Iterator[str]:
    for family, own in plans.items():
        on = [any(step.name == name for step in plan.steps) for plan in own]
        yield from [family if all(on) else f"some {family}"] * any(on)


def _reasons(module: ModuleType) -> Iterator[str]:
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        match node:
            case ast.Call(func=ast.Name(id="require" | "Refusal"), args=[*_, reason]):
                yield from {_text(reason, module)} - {"…"}


def _text(node: ast.expr, module: ModuleType) -> str:
    """A stated limit is filled in. What depends on the model is left out."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(_text(part, module) for part in parts)
        case ast.FormattedValue(value=ast.Name(id=name)) if name.isupper():
            return str(getattr(module, name))
    return "…"
