"""Between a lowering and a saved plan: what was chosen, and whether it still fits the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from et_passkit.api.attempts import Job
from et_passkit.api.plan import pipeline_of
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import FLOAT
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.planning.presets import preset_name
from et_passkit.planning.saved import SavedLayer, SavedMethod, SavedMix
from et_passkit.quantization.calibration import Call
from et_passkit.quantization.integer_io import io_of
from et_passkit.quantization.layers import Layer, layer_of
from et_passkit.quantization.rounding import Rounder
from et_passkit.quantization.scheme import Scheme
from et_passkit.quantization.weights import weights_of
from et_passkit.reporting.quantization import Choice

_MISFIT = "The saved plan does not fit the model:"
_SEARCH_AGAIN = "Search again with 'auto' and save that plan, or edit the file."


def method_of(program: ExportedProgram) -> SavedMethod:
    source = Program(program)
    inputs = tuple(f"{port.dtype}{list(port.shape)}" for port in io_of(program, None).inputs)
    return SavedMethod(inputs, sum(source.stored(node).numel() for node in weight_nodes(source)))


def require_fit(saved: SavedMethod, found: SavedMethod) -> None:
    """New values for the weights fit. Tuning and a mix would not carry over to other sizes."""
    for key in ("inputs", "weights"):
        if (old := getattr(saved, key)) not in (None, new := getattr(found, key)):
            raise PasskitError(
                f"{_MISFIT} it was made for {key} = {old}, and the model has {new}. Save a plan "
                f"for this model, or remove {key} from the file to use it all the same."
            )


def override_names(overrides: Mapping[Any, Any] | None) -> dict[str, str]:
    """As the command line would have them."""
    pairs = (overrides or {}).items()
    return {getattr(key, "__name__", key): preset or FLOAT for key, preset in pairs}


def mix_of(scheme: Scheme, holds_out: bool) -> SavedMix:
    layers = (SavedLayer(*_spelled(layer), preset) for layer, preset in scheme.layers.items())
    ordered = tuple(sorted(layers, key=lambda layer: (layer.module, layer.line)))
    return SavedMix(scheme.default, holds_out, ordered, dict(sorted(scheme.levels.items())))


def replayed(
    mix: SavedMix, job: Job, int8: Scheme, calibration: Sequence[Call]
) -> tuple[Scheme, tuple[Choice, ...]]:
    """The scheme that the search ended with, from the same graph and the same rounding."""
    catalog = pipeline_of(job.plan).catalog
    scheme = replace(int8, default=preset_name(mix.preset, catalog))
    if not (mix.layers or mix.weight_levels):
        return scheme, ()
    unfolded = job.in_int8(int8, scheme.default).unfolded
    present = set(map(layer_of, unfolded.nodes()))
    presets = {
        (saved.module, saved.line): preset_name(saved.preset, catalog) for saved in mix.layers
    }
    weights = [weight for weight in weights_of(unfolded) if weight.name in mix.weight_levels]
    lost = presets.keys() - set(map(_spelled, present))
    _require_none("layer", (" at ".join(filter(None, layer)) for layer in lost))
    _require_none("weight", mix.weight_levels.keys() - {weight.name for weight in weights})
    if wrong := [name for name, levels in mix.weight_levels.items() if levels < 1]:
        raise PasskitError(f"The saved plan gives {wrong[0]} no levels. Give it 1 or more.")
    rounder = Rounder(unfolded, weights, map(pytree.tree_leaves, calibration))
    scheme = replace(
        scheme,
        layers={layer: presets[_spelled(layer)] for layer in present if _spelled(layer) in presets},
        weights={w.name: rounder.round(w, w.steps_for(mix.weight_levels[w.name])) for w in weights},
        levels=mix.weight_levels,
    )
    coarse = {
        layer_of(w.layer): levels
        for w in weights
        if (levels := scheme.levels[w.name]) < w.largest_code
    }
    choices = (
        Choice(
            *layer,
            (),
            scheme.layers.get(layer, scheme.default),
            "the saved plan",
            coarse.get(layer),
        )
        for layer in sorted({*scheme.layers, *coarse}, key=_spelled)
    )
    return scheme, tuple(choices)


def _spelled(layer: Layer) -> tuple[str, str]:
    """Without the folder of the model's file, which differs from one machine to the next."""
    location, module = layer
    return module, str(location or "")


def _require_none(kind: str, lost: Iterable[str]) -> None:
    if names := sorted(lost):
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        raise PasskitError(f"{_MISFIT} that has no {kind} {names[0]}{more}. {_SEARCH_AGAIN}")
