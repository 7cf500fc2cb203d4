"""``qualcomm.guard_integer_casts``"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    QuantParams,
    Rewrite,
    operand,
    output_qparams,
    value,
)

_ONE_BYTE = QuantParams(1.0, 0, 0, 255, torch.uint8)
_UINT16 = torch.int32  # The backend's spelling of uint16.


class GuardIntegerCasts(Rewrite[Node]):
    """HTP takes an integer that is cast to a quantized tensor for a code, whatever the scale.

        quantize(n.float(), scale)  ->  quantize(dequantize(quantize(n.float(), 1)), scale)

    A padding mask would become almost zero. Booleans come out right in 8 bits, and are refused in
    16, so they take the same way. Integers that may be negative are converted on the CPU.
    """

    anchors = ("to",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        source = operand(node)
        given, wanted = value(source).dtype, output_qparams(node)
        if given.is_floating_point or wanted is None or (wanted.scale, wanted.zero_point) == (1, 0):
            return None
        if given == torch.int64 and source in program.user_inputs() and len(source.users) == 1:
            return None  # The backend merges this cast with its own, and the result is right.
        return None if given == torch.bool and wanted.dtype != _UINT16 else node

    def replace(self, cast: Node, edit: Editor) -> None:
        integers, wanted = operand(cast), output_qparams(cast)
        assert wanted is not None
        low, high = (
            (q - wanted.zero_point) * wanted.scale for q in (wanted.quant_min, wanted.quant_max)
        )
        one = torch.ones([1] * value(cast).dim(), dtype=value(cast).dtype)
        whole = replace(wanted, scale=1.0, zero_point=0)
        if value(integers).dtype == torch.bool:
            edit.replace(cast, edit.requantize(edit.call_like(cast), _ONE_BYTE))
        elif low >= 0 and high <= whole.quant_max:
            # The backend would fuse a bare change of scale into the cast.
            unit = edit.requantize(
                edit.constant(one, "one"), replace(whole, scale=1 / whole.quant_max)
            )
            codes = edit.requantize(edit.call_like(cast), whole)
            edit.replace(cast, edit.emit(torch.mul, codes, unit))
        else:  # HTP has no product of two dtypes.
            edit.substitute(cast, edit.emit(torch.mul, one, integers))
