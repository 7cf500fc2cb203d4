"""What the Ethos-U chips can do, and where each figure comes from. Nothing here imports torch."""

MAX_STRIDE = 3
"""ExecuTorch's ``convolution_support.py`` leaves a longer stride with padding on the CPU. Without
padding, Vela runs it one output pixel at a time."""
MAX_KERNEL = 64
"""The highest kernel of a convolution, from the same file."""
MAX_WINDOW = 256
"""The longest side of a pool, from ExecuTorch's ``pool_2d_support.py``."""
BRICK_DEPTH = 16
"""Feature maps are stored in bricks of this many channels: Vela's format NHCWB16."""
CHANNELS_PER_STEP, TAPS_PER_STEP = 8, 4
"""What the multipliers take at once in a shallow int8 convolution, from the part-kernel-first
cycle count in Vela's ``npu_performance.py``."""
FEW_CHANNELS = CHANNELS_PER_STEP // 2
"""An image of up to this depth, such as RGB or RGBA, leaves half of those multipliers idle."""
MAX_SIDE = 65535
"""The longest axis of a feature map, from Vela's ``tflite_supported_operators.py``."""
