"""Arm's part of the header and of the firmware folder."""

from __future__ import annotations

import string
from collections.abc import Sequence
from pathlib import Path

from et_passkit import BuildNeeds

SOURCES = Path(__file__).with_name("sources")
CMSIS_NN = "8.0.0"  # Before it, a transposed convolution is wrong.
_HELIUM, _DSP = "defined(__ARM_FEATURE_MVE)", "defined(__ARM_FEATURE_DSP)"
# CMSIS-NN chooses its kernels by these, and each kind wants other weights and other scratch.
_CONDITIONS = {"mve": _HELIUM, "dsp": f"{_DSP} && !{_HELIUM}", "scalar": f"!{_DSP} && !{_HELIUM}"}
# What GCC builds each instruction set with, where that is not simply the core.
_CPUS = {
    **{(core, "scalar"): "cortex-m3" for core in ("4", "7")},
    **{(core, "scalar"): "cortex-m33+nodsp" for core in ("33", "35p", "55", "85")},
    **{(core, "dsp"): "cortex-m55+nomve" for core in ("55", "85")},
    ("85", "mve"): "cortex-m55",  # The same instructions, and GCC 12 has no M85.
}
# Each board's largest, less a MiB where the stack lies in it too.
_RAMS = {"mps2-an386": (0x2100_0000, 0x21F0_0000), "mps3-an547": (0x6000_0000, 0x7000_0000)}
_WITHOUT_FPU = ("cortex-m0", "cortex-m0plus", "cortex-m3", "cortex-m23")


def of_kernels(kernels: Sequence[str], isa: str) -> BuildNeeds:
    if not any(kernel.startswith("cortex_m::quantized_") for kernel in kernels):
        return BuildNeeds()
    error = (
        f"This program is wrong unless its kernels are built for the instruction set {isa}. "
        "Change -mcpu, or lower it with another value of the option isa."
    )
    return BuildNeeds({"ISA": isa, "CMSIS_NN_VERSION": CMSIS_NN}, {_CONDITIONS[isa]: error})


def board_of(core: str) -> str:
    """QEMU's board with an M4 or an M55. Each also runs what is built for the cores before it."""
    return "mps2-an386" if core in ("0", "0plus", "3", "4") else "mps3-an547"


def build_files(core: str, isa: str) -> dict[str, str]:
    """The runtime from checkouts, and a toolchain file for QEMU."""
    cpu = _CPUS.get((core, isa), f"cortex-m{core}")
    board = board_of(core)
    fields = {
        "flags": f"-mcpu={cpu} -mthumb -mfloat-abi={'soft' if cpu in _WITHOUT_FPU else 'hard'}",
        "board": board,
        **dict(zip(("start", "end"), map(hex, _RAMS[board]), strict=True)),
    }
    files = {name: source(name) for name in ("runtime.cmake", "register_kernel.h", "qemu-start.c")}
    return files | {"qemu.cmake": _Template(source("qemu.cmake")).substitute(fields)}


def ethos_u_files(name: str) -> dict[str, str]:
    symbols = _Template(source("ethos_u.c")).substitute(name=name, NAME=name.upper())
    files = {f"{name}_ethos_u.c": symbols, "no-npu.cpp": source("no-npu.cpp")}
    return build_files("55", "mve") | files


def source(name: str) -> str:
    return (SOURCES / name).read_text(encoding="utf-8")


class _Template(string.Template):
    delimiter = "@"  # CMake has the dollar.
