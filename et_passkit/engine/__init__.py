"""What a pass is written with; see docs/engine.md. Importing this imports torch and ExecuTorch."""

from et_passkit.engine.aliasing import is_only_for
from et_passkit.engine.axes import inverse_permutation, normalize_axis, permutation_of, reduced_axes
from et_passkit.engine.channels import Channelwise, Producer
from et_passkit.engine.convolution import Convolution, float_weight
from et_passkit.engine.editor import Editor
from et_passkit.engine.movement import Blocks, Movement, movements_into, moves_data
from et_passkit.engine.ops import (
    MOVEMENTS,
    arguments,
    is_pointwise,
    is_tensor,
    only_user,
    op_name,
    operand,
    readers,
    shape,
    users,
    value,
)
from et_passkit.engine.program import Program
from et_passkit.engine.quantization import QuantParams, input_qparams, output_qparams
from et_passkit.engine.refusals import Refusal, require
from et_passkit.engine.regions import nodes_between, require_private
from et_passkit.engine.rewrite import Draft, GraphPass, Rewrite
from et_passkit.engine.sizes import is_static, plain_order, same_shape, same_size

__all__ = [
    "MOVEMENTS",
    "Blocks",
    "Channelwise",
    "Convolution",
    "Draft",
    "Editor",
    "GraphPass",
    "Movement",
    "Producer",
    "Program",
    "QuantParams",
    "Refusal",
    "Rewrite",
    "arguments",
    "float_weight",
    "input_qparams",
    "inverse_permutation",
    "is_only_for",
    "is_pointwise",
    "is_static",
    "is_tensor",
    "movements_into",
    "moves_data",
    "nodes_between",
    "normalize_axis",
    "only_user",
    "op_name",
    "operand",
    "output_qparams",
    "permutation_of",
    "plain_order",
    "readers",
    "reduced_axes",
    "require",
    "require_private",
    "same_shape",
    "same_size",
    "shape",
    "users",
    "value",
]
