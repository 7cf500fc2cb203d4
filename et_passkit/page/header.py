"""A report as a C header: the buffers, the memory and the kernels that firmware needs."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator

from et_passkit.contracts.errors import PasskitError
from et_passkit.reporting.deployment import IO, Port
from et_passkit.reporting.report import ReportData

# The others, such as float16, have no type that every C compiler knows. Their bits get one.
_C_TYPES = {"float32": "float", "float64": "double", "float": "double", "int": "int64_t"}
_C_TYPES |= {"bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}


def header(report: ReportData, name: str) -> str:
    if (firmware := report.firmware) is None:
        raise PasskitError(
            "The header needs the sizes of the .pte. Call et_passkit.to_executorch(edge) first."
        )
    prefix = _identifier(name)
    methods = {f"{prefix}_{_identifier(n)}": own.io for n, own in report.methods.items()}
    if len(methods) < len(report.methods):
        raise PasskitError(f"Two of {', '.join(report.methods)} are one name in C. Rename one.")
    needs = {
        "TARGET": _string(report.target),
        "PTE_BYTES": firmware.pte_bytes,
        "ARENA_BYTES": f"{firmware.arena_bytes} /* Memory-planned buffers. */",
        "SCRATCH_BYTES": f"{firmware.scratch_bytes} /* Temporary memory for delegates. */",
        "BACKENDS": _string(",".join(firmware.backends)),
        "KERNELS": f"{_string(','.join(firmware.kernels))} /* For EXECUTORCH_SELECT_OPS_LIST. */",
    }
    blocks = [
        "/* Written by et-passkit. A code stands for (code - ZERO_POINT) * SCALE. */",
        f"#ifndef {prefix}_PASSKIT_H\n#define {prefix}_PASSKIT_H",
        "#include <stdint.h>",
        _defines(prefix, needs),
        *(b for own, io in (methods or {prefix: report.io}).items() if io for b in _ports(own, io)),
        "#endif",
    ]
    return "\n\n".join(blocks) + "\n"


def _ports(prefix: str, io: IO) -> Iterator[str]:
    yield _defines(prefix, {"INPUT_COUNT": len(io.inputs), "OUTPUT_COUNT": len(io.outputs)})
    for side, ports in (("INPUT", io.inputs), ("OUTPUT", io.outputs)):
        yield from (_defines(f"{prefix}_{side}{k}", _fields(port)) for k, port in enumerate(ports))


def _fields(port: Port) -> dict[str, object]:
    fields: dict[str, object] = {"NAME": _string(port.name)}
    if port.dtype in _C_TYPES or re.fullmatch(r"u?int\d+", port.dtype):
        fields["TYPE"] = _C_TYPES.get(port.dtype, f"{port.dtype}_t")
    if None in port.max_shape:
        raise PasskitError(
            f"A size of {port.name} has no bound, so no buffer can hold it. Give its Dim a max."
        )
    largest = [size or 0 for size in port.max_shape or port.shape]
    fields |= {"ELEMENTS": math.prod(largest), "RANK": len(port.shape)}
    if port.max_shape:
        fields["MAX_SHAPE"] = _list(largest)
    if port.shape:
        fields |= {"SHAPE": _list(port.shape), "DIM_ORDER": _list(port.dim_order)}
    if port.scale is not None:
        fields |= {"SCALE": f"{port.scale:.9e}f", "ZERO_POINT": f"({port.zero_point})"}
        fields |= {"MIN": f"({port.quant_min})", "MAX": f"({port.quant_max})"}
    if port.fed_by is not None:
        fields["FED_BY_OUTPUT"] = port.fed_by
    return fields


def _defines(prefix: str, fields: dict[str, object]) -> str:
    return "\n".join(f"#define {prefix}_{key} {text}" for key, text in fields.items())


def _list(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _string(text: str) -> str:
    """Octal escapes end after three digits, so no character that follows can join one."""
    safe = re.sub(rb"[^\w ,.:\[\]'+-]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{safe.decode()}"'


def _identifier(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = "_".join(re.findall("[A-Z0-9]+", plain.upper()))
    return words if words[:1].isalpha() else f"MODEL_{words}".rstrip("_")
