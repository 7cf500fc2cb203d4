"""What a pass is written with. Importing this imports torch and ExecuTorch."""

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
    shape,
    users,
    value,
)
from et_passkit.engine.program import Program
from et_passkit.engine.quantization import Grid, input_grid, output_grid
from et_passkit.engine.rewrite import Draft, GraphPass, Refusal, Rewrite, require
from et_passkit.engine.sizes import is_static, same_shape, same_size

__all__ = [
    "MOVEMENTS",
    "Blocks",
    "Channelwise",
    "Convolution",
    "Draft",
    "Editor",
    "GraphPass",
    "Grid",
    "Movement",
    "Producer",
    "Program",
    "Refusal",
    "Rewrite",
    "arguments",
    "float_weight",
    "input_grid",
    "is_pointwise",
    "is_static",
    "is_tensor",
    "movements_into",
    "moves_data",
    "only_user",
    "op_name",
    "operand",
    "output_grid",
    "require",
    "same_shape",
    "same_size",
    "shape",
    "users",
    "value",
]
