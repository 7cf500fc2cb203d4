"""Read `lower`'s arguments, with a saved plan behind them, as a checked request and a unit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.export import ExportedProgram

from et_passkit.api.loading import load, reader_defaults, with_loaded
from et_passkit.api.plan import Plan, loaded_of, targets_of
from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import FLOAT
from et_passkit.data.files import Files
from et_passkit.engine.program import Program
from et_passkit.lowering import camera
from et_passkit.lowering.capturing import Copies, Source, capture, paths_in
from et_passkit.lowering.order import with_primed_state
from et_passkit.lowering.ports import with_ports
from et_passkit.lowering.request import Request
from et_passkit.lowering.state import with_shared_state
from et_passkit.lowering.unit import Method, Unit, naming
from et_passkit.planning.saved import SavedData, SavedMethod, SavedMix, SavedPlan
from et_passkit.quantization.integer_io import io_of
from et_passkit.quantization.pt2e import tensors_of

_MISFIT = "The saved plan does not fit the model:"


@dataclass(frozen=True)
class Task:
    """``data`` names the files that the calibration batches came from, and ``given`` is the unit
    before any buffer became ports.
    """

    plan: Plan
    unit: Unit
    request: Request
    data: SavedData
    given: Unit

    def as_saved(self, mixes: Mapping[str, SavedMix | None]) -> SavedPlan | str:
        """The request as a plan's file holds it, or why none can."""
        first, *others = map(self.request.of, self.unit.methods)
        is_alike = all(
            (o.quantizer, o.overrides) == (first.quantizer, first.overrides) for o in others
        )
        if not (is_alike and isinstance(first.quantizer, str | None)):
            return "A plan can hold one preset's name and one set of overrides. Lower with those."
        overrides = (first.overrides or {}).items()
        return SavedPlan(
            target=self.plan.target,
            quantizer=first.quantizer,
            quantized_io=bool(first.quantized_io),
            camera=bool(first.camera),
            simulator=first.simulator,
            cost_model=first.cost_model,
            overrides={getattr(k, "__name__", str(k)): preset or FLOAT for k, preset in overrides},
            methods={
                name: replace(
                    _sizes_of(method.model),
                    mix=mixes[name],
                    feedback=tuple(method.feedback.items()),
                )
                for name, method in self.given.methods.items()
            },
            data=self.data,
        )


def read(
    plan: Plan,
    source: Source,
    request: Request,
    reader: str | None = None,
    reader_options: Mapping[str, Any] | None = None,
) -> Task:
    """What the caller gives wins over a loaded plan."""
    saved = loaded_of(plan) or SavedPlan(target="")
    keys = ("quantizer", "overrides", "quantized_io", "camera", "simulator", "cost_model")
    unset = {key: getattr(saved, key) for key in keys if getattr(request, key) in (None, {})}
    request = replace(request, targets=targets_of(plan), **unset)
    note = None
    if loaded := load(source, request):
        source, request, note = with_loaded(loaded, source, request, saved.data)
    is_named = isinstance(source.model, Mapping)
    split = _by_method(source, request) if is_named else {"forward": (source, request)}
    if taken := split.keys() & (request.constant_methods or {}).keys():
        raise PasskitError(f"{min(taken)} is both a method and a constant method. Rename one.")
    if saved.methods and saved.methods.keys() != split.keys():
        raise PasskitError(
            f"{_MISFIT} its methods are {list(saved.methods)}, and the model's {list(split)}. "
            "Save a plan for this model."
        )
    options = {**saved.data.reader_options, **(reader_options or {})}
    options = reader_defaults(loaded, options) | options
    files = Files(request.targets[0].catalog.parts, reader or saved.data.reader, options)
    files.notes += filter(None, [note])
    methods, requests, paths, weights = {}, {}, [], Copies()
    for name, (own, wanted) in split.items():
        with naming(name, is_named):
            fit = saved.methods.get(name, SavedMethod())
            wanted = replace(wanted, mix=fit.mix).checked()
            if own.calibration is None and (wanted.quantizer or wanted.overrides):
                own = replace(own, calibration=saved.data.paths_for(name) or None)
            if own.feedback is None:
                own = replace(own, feedback=dict(fit.feedback))
            _require_agreement(own, wanted)
            methods[name] = capture(name, own, wanted.targets[0], files, weights)
            if wanted.camera:
                methods[name] = camera.taking_bytes(methods[name], options)
            _require_fit(fit, _sizes_of(methods[name].model))
            requests[name] = _after_training(methods[name], wanted)
        paths += [f"{name}=" * is_named + str(p.absolute()) for p in paths_in(own.calibration)]
    files.require_used({*(reader_options or ())} - {*camera.OPTIONS * bool(request.camera)})
    request = replace(request, methods=requests)
    unit = with_primed_state(with_shared_state(Unit(methods, is_named, files.notes)))
    data = SavedData(tuple(paths), files.reader, options)
    return Task(plan, with_ports(unit, request), request, data, given=unit)


def _by_method(source: Source, request: Request) -> dict[str, tuple[Source, Request]]:
    """A method that a dictionary leaves out has nothing of that kind."""
    names = list(source.model)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise PasskitError(f"The methods are {names}. Give models by name, as in {{'encode': a}}.")
    if request.generate_etrecord:
        raise PasskitError("An ETRecord is kept for one method. Lower that one alone.")
    data = {
        key: item for key, item in vars(source).items() if item is not None and item is not False
    }
    choices = {key: item for key, item in vars(request).items() if _is_by_method(key, item)}
    for key, item in (data | choices).items():
        if not isinstance(item, Mapping):
            raise PasskitError(
                f"For several methods, {key} is a dictionary whose keys are {', '.join(names)}."
            )
        for other in item.keys() - set(names):
            raise PasskitError(
                f"{key} names the method {other!r}.{did_you_mean(str(other), names)} "
                f"The methods are {', '.join(names)}."
            )

    def own(whole: Any, split: dict[str, Any], name: str) -> Any:
        return replace(whole, **{key: item.get(name) for key, item in split.items()})

    return {name: (own(source, data, name), own(request, choices, name)) for name in names}


def _is_by_method(key: str, item: Any) -> bool:
    """Overrides, metrics and limits are dictionaries themselves."""
    if key in ("overrides", "metrics", "limits") and isinstance(item, Mapping):
        return bool(item) and all(isinstance(inner, Mapping | list) for inner in item.values())
    return key in ("quantizer", "min_sqnr_db") and isinstance(item, Mapping)


def _require_agreement(source: Source, request: Request) -> None:
    if source.calibration is not None and request.quantizer is None and not request.overrides:
        raise PasskitError("calibration has no use without a quantizer. Add quantizer='int8'.")
    if source.validation is False and (request.has_limits or request.metrics):
        raise PasskitError(
            "validation=False measures nothing. Leave it out to use min_sqnr_db, limits or metrics."
        )


def _after_training(method: Method, request: Request) -> Request:
    """Refuses what would undo `prepare_qat`."""
    if method.origin is None:
        return request
    is_same = request.quantizer in (None, method.origin.quantizer)
    if not is_same or request.overrides or method.calibration:
        raise PasskitError(
            "Training has set the model's scales. Leave out quantizer, overrides and calibration."
        )
    return replace(request, quantizer=None)


def _sizes_of(model: ExportedProgram) -> SavedMethod:
    weights = tensors_of(Program(model)).values()
    inputs = tuple(f"{port.dtype}{list(port.shape)}" for port in io_of(model, None).inputs)
    return SavedMethod(inputs, sum(weight.numel() for weight in weights))


def _require_fit(saved: SavedMethod, found: SavedMethod) -> None:
    """New values for the weights fit. Tuning and a mix would not carry over to other sizes."""
    for key in ("inputs", "weights"):
        if (old := getattr(saved, key)) not in (None, new := getattr(found, key)):
            raise PasskitError(
                f"{_MISFIT} it was made for {key} = {old}, and the model has {new}. Save a plan "
                f"for this model, or remove {key} from the file to use it all the same."
            )
