"""Fill the templates of a firmware folder."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import torch

from et_passkit.contracts.errors import PasskitError
from et_passkit.firmware.rehearsal import Rehearsal, Take, state_names
from et_passkit.lowering.lowered import Lowered, history_of
from et_passkit.lowering.needs import toolchains_of
from et_passkit.page.header import c_identifier, c_string
from et_passkit.reporting.deployment import Port, aligned
from et_passkit.reporting.files import MARK

MOST_MIB = 64
"""A C compiler needs many times an array's size in memory."""
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("et_passkit.firmware"),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


@dataclass(frozen=True)
class _Carried:
    """State that leaves by an output and returns by an input. It waits at ``offset``."""

    port: Port
    offset: int
    first: bytes


def firmware_files(lowered: Lowered, pte: bytes, name: str) -> dict[str, bytes]:
    """By their names in the folder. ``pte`` is what ``lowered`` was last serialised to."""
    if len(pte) > MOST_MIB << 20:
        raise PasskitError(
            f"The .pte has {len(pte) >> 20} MiB, and a C array is written for {MOST_MIB} at most. "
            "Load the file itself, with the sizes in the header."
        )
    report, history, prefix = lowered.report, history_of(lowered), c_identifier(name).lower()
    header, rehearsal = report.to_header(name), Rehearsal(lowered)
    takes = rehearsal.play()
    state: dict[str, _Carried] = {}
    methods = []
    for method, take in zip(history.unit.methods.values(), takes, strict=False):
        io, names = rehearsal.io(method), state_names(method)
        loops = [
            (
                k,
                len(io.written) + method.feedback[k],
                _placed(state, own, io.inputs[k], take.inputs[k]),
            )
            for k, own in names.items()
        ]
        methods.append({"name": method.name, "io": io, "loops": loops})
    assert report.firmware is not None
    texts = {f"{prefix}_sizes.h": header}
    for toolchain in toolchains_of(history.routes):
        for file, text in toolchain.firmware_files(prefix, report.firmware).items():
            comment = f"# {MARK}" if file.endswith(".cmake") else f"/* {MARK} */"
            texts[file] = f"{comment}\n{text}"
    vendors = [file for file in texts if re.fullmatch(rf"{prefix}_\w+\.(c|cpp)", file)]
    fields = {
        **{"p": prefix, "P": prefix.upper(), "mark": MARK, "firmware": report.firmware},
        **{"methods": methods, "state": list(state.values()), "pte": pte},
        **{"string": c_string, "identifier": c_identifier, "listed": _listed},
        "areas": ["arena", "scratch", "runtime", *["state"] * bool(state)],
        "sources": [f"{prefix}_api.cpp", f"{prefix}_pte.c", *vendors],
        **_script(takes, {own["name"]: own for own in methods}),
    }
    for template in _TEMPLATES.list_templates():
        file = template.removesuffix(".in").replace("NAME", prefix)
        texts[file] = _TEMPLATES.get_template(template).render(fields)
    return {file: text.encode() for file, text in texts.items()}


def _placed(state: dict[str, _Carried], name: str, port: Port, first: torch.Tensor) -> _Carried:
    port = replace(port, name="", fed_by=None)
    end = sum(aligned(len(one.first)) for one in state.values())
    carried = state.setdefault(name, _Carried(port, end, _stored(first)))
    if port.max_shape or carried.port != port:
        raise PasskitError(
            f"The state {name} varies in size, or has other codes in another method, so the C API "
            "cannot carry it. Fix its size, or leave out quantized_io."
        )
    return carried


def _script(takes: Sequence[Take], methods: dict[Any, Any]) -> dict[str, Any]:
    """The test's calls. Each array is written once, however many calls have it."""
    arrays: dict[bytes, int] = {}

    def values(items: Sequence[Any], skipped: Any = ()) -> list[dict[str, Any]]:
        tensors = {
            port: torch.as_tensor(item, dtype=torch.float64 if isinstance(item, float) else None)
            for port, item in enumerate(items)
            if isinstance(item, torch.Tensor | int | float) and port not in skipped
        }
        return [
            {"port": port, "tensor": x, "array": arrays.setdefault(_stored(x), len(arrays))}
            for port, x in tensors.items()
        ]

    calls = []
    for take in takes:
        fixed = [k for k, item in enumerate(take.inputs) if not isinstance(item, torch.Tensor)]
        fed = [position for position, *_ in methods[take.method]["loops"]]
        inputs = values(take.inputs, [*fixed, *fed])
        calls.append({"method": take.method, "inputs": inputs, "outputs": values(take.outputs)})
    return {"calls": calls, "arrays": list(arrays), "ran_on": takes[0].ran_on}


def _stored(tensor: torch.Tensor) -> bytes:
    """As it lies in memory."""
    flat = tensor.detach().permute(tensor.dim_order()).reshape(-1).clone()
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def _listed(data: bytes) -> str:
    lines = (",".join(map(str, data[k : k + 24])) for k in range(0, len(data), 24))
    return textwrap.indent(",\n".join(lines) or "0", "  ")
