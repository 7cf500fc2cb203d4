"""A report as a C header: the buffers, the memory and the kernels that firmware needs."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from et_passkit.contracts.errors import PasskitError
from et_passkit.reporting.deployment import ALIGNMENT, IO, Firmware, PlannedBuffer, Port
from et_passkit.reporting.files import MARK
from et_passkit.reporting.report import ReportData

# The others, such as float16, have no type that every C compiler knows. Their bits get one.
_C_TYPES = {"float32": "float", "float64": "double", "float": "double", "int": "int64_t"}
_C_TYPES |= {"bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}


def header(report: ReportData, name: str) -> str:
    if (firmware := report.firmware) is None:
        raise PasskitError(
            "The header needs the sizes of the .pte. Call et_passkit.to_executorch(edge) first."
        )
    prefix = c_identifier(name)
    named = {f"{prefix}_{c_identifier(method)}": method for method in report.methods}
    if len(named) < len(report.methods):
        raise PasskitError(f"Two of {', '.join(report.methods)} are one name in C. Rename one.")
    blocks = [
        f"/* {MARK}\n   A code stands for (code - ZERO_POINT) * SCALE. */",
        f"#ifndef {prefix}_PASSKIT_H\n#define {prefix}_PASSKIT_H",
        "#include <stdint.h>",
        *(f"#if !({c})\n#error {c_string(why)}\n#endif" for c, why in firmware.conditions.items()),
        _defines(prefix, {"TARGET": c_string(report.target), **_needs(firmware)}),
    ]
    for own, method in (named or {prefix: "forward"}).items():
        if buffers := firmware.buffers.get(method):
            blocks.append(_buffers(own, buffers))
        if io := report.methods.get(method, report).io:
            blocks += _ports(own, io)
    return "\n\n".join([*blocks, "#endif"]) + "\n"


def _needs(firmware: Firmware) -> dict[str, object]:
    needs: dict[str, object] = {
        "ALIGNMENT": f"{ALIGNMENT} /* Of the .pte, the arena and the scratch. */",
        "PTE_BYTES": firmware.pte_bytes,
        "ARENA_BYTES": f"{firmware.arena_bytes} /* The planned buffers of all methods. */",
        "SCRATCH_BYTES": f"{firmware.scratch_bytes} /* For the temporary allocator. */",
    }
    if sizes := firmware.runtime_bytes:
        either = f"(UINTPTR_MAX > 0xFFFFFFFFu ? {sizes[64]} : {sizes[32]})"
        needs["RUNTIME_BYTES"] = f"{either} /* For the method allocator. */"
        needs["USES_HEAP"] = f"{int(bool(firmware.on_heap))} /* For a backend's own tensors. */"
    needs["BACKENDS"] = c_string(",".join(firmware.backends))
    kernels = c_string(",".join(firmware.kernels))
    needs["KERNELS"] = f"{kernels} /* For EXECUTORCH_SELECT_OPS_LIST. */"
    return needs | {k: c_string(v) if isinstance(v, str) else v for k, v in firmware.macros.items()}


def _buffers(prefix: str, buffers: Sequence[PlannedBuffer]) -> str:
    fields: dict[str, object] = {"BUFFER_COUNT": len(buffers)}
    for k, buffer in enumerate(buffers):
        own = {"BYTES": buffer.size, "OFFSET": buffer.offset, "IS_SHARED": int(buffer.is_shared)}
        fields |= {f"BUFFER{k}_{key}": number for key, number in own.items()}
    return _defines(prefix, fields)


def _ports(prefix: str, io: IO) -> Iterator[str]:
    inputs, outputs = list(map(_fields, io.inputs)), list(map(_fields, io.runtime_outputs))
    for fields, port in zip(inputs, io.inputs, strict=True):
        if port.fed_by is not None:
            fields["FED_BY_OUTPUT"] = len(io.written) + port.fed_by
    for fields, position in zip(outputs, io.written, strict=False):
        fields["IS_INPUT"] = position
    yield _defines(prefix, {"INPUT_COUNT": len(inputs), "OUTPUT_COUNT": len(outputs)})
    for side, ports in (("INPUT", inputs), ("OUTPUT", outputs)):
        yield from (_defines(f"{prefix}_{side}{k}", fields) for k, fields in enumerate(ports))


def _fields(port: Port) -> dict[str, object]:
    fields: dict[str, object] = {"NAME": c_string(port.name)}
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
    return fields


def _defines(prefix: str, fields: dict[str, object]) -> str:
    return "\n".join(f"#define {prefix}_{key} {text}" for key, text in fields.items())


def _list(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def c_string(text: str) -> str:
    """Octal escapes end after three digits, so no character that follows can join one."""
    safe = re.sub(rb"[^\w ,.:\[\]'+-]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{safe.decode()}"'


def c_identifier(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = "_".join(re.findall("[A-Z0-9]+", plain.upper()))
    return words if words[:1].isalpha() else f"MODEL_{words}".rstrip("_")
