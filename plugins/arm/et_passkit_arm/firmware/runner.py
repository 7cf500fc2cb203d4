"""Build the program that runs a ``.pte`` on QEMU, in the user's cache folder."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from et_passkit import Context, PasskitError
from et_passkit_arm.firmware import needs
from et_passkit_arm.planning import cores

_TOOLS = {
    "qemu-system-arm": "qemu-system-arm",
    "arm-none-eabi-g++": "gcc-arm-none-eabi, libnewlib-arm-none-eabi and "
    "libstdc++-arm-none-eabi-newlib",
    "cmake": "cmake",
}


def lacking(context: Context) -> str | None:
    if not cores.has_checkouts(context):
        return f"QEMU needs the target options {' and '.join(cores.CHECKOUTS)}"
    absent = (tool for tool in _TOOLS if not shutil.which(tool))
    return next(
        (f"{tool} is not installed; Debian has it in {_TOOLS[tool]}" for tool in absent), None
    )


def build(context: Context, kernels: Collection[str], copy: Path) -> None:
    """The first build for a core takes minutes. Later ones compile only what is new or changed."""
    files = needs.build_files(cores.core_of(context), cores.isa_of(context))
    files |= {
        "CMakeLists.txt": needs.source("runner.cmake"),
        "runner.cpp": needs.source("runner.cpp"),
    }
    settings = [f"-D{name.upper()}={context.options[name]}" for name in cores.CHECKOUTS]
    digest = hashlib.sha256(repr((files, settings)).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    (folder := cache / "et-passkit" / "qemu" / digest).mkdir(parents=True, exist_ok=True)
    settings += [f"-DKERNELS={';'.join(sorted(kernels))}", "-DCMAKE_TOOLCHAIN_FILE=qemu.cmake"]
    settings.append(f"-DPYTHON={sys.executable}")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in (name for name in files if not (folder / name).exists()):
            (folder / name).write_text(files[name], encoding="utf-8")
        _cmake(folder, "-S", ".", "-B", "build", *settings)
        _cmake(folder, "--build", "build", "--parallel", str(os.cpu_count() or 1))
        shutil.copy(folder / "build" / "runner", copy)


def _cmake(folder: Path, *arguments: str) -> None:
    done = subprocess.run(
        ["cmake", *arguments], cwd=folder, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        errors = re.findall(r"(?:error: |undefined reference |\(message\):\n)(.*)", done.stderr)
        raise PasskitError(
            f"The runtime for QEMU does not build: {[*errors, done.stderr][0].strip()} Check that "
            f"the checkouts suit the installed ExecuTorch. The build is in {folder}"
        )
