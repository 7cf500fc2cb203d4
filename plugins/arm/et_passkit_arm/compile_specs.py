"""From a context to ExecuTorch's compile spec, and from there to Vela's command line."""

from __future__ import annotations

import contextlib
import io
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ethosu.vela import vela
from ethosu.vela.errors import VelaError
from executorch.backends.arm.ethosu import EthosUCompileSpec

from et_passkit import Context, PasskitError
from et_passkit_arm import patches
from et_passkit_arm.planning.vela_config import merged_config

# The flags are serialised, and split at spaces. So they name no path of the user's.
_OWN_CONFIG = "Board/board.ini"
_ASKS_FOR_OUTPUT = ("--verbose", "--show", "--timing")
_LOG = logging.getLogger("et_passkit.arm.vela")
_DIRECT_DRIVE = ["--separate-io-regions", "--cop-format=COP2"]


def compile_spec_of(context: Context) -> Any:
    if context.partitioner is not None:
        return context.partitioner.compile_spec
    if context.chip is None:
        raise PasskitError("Lowering for Arm needs a chip, as in 'arm:ethos-u55-128'.")
    options = context.options
    flags = [*options.get("extra_flags", ()), *_DIRECT_DRIVE * options.get("direct_drive", False)]
    flags += ["--enable-debug-db"] * ("debug_mode" in options)
    named = ("system_config", "memory_mode", "max_scratch_size")
    settings = {key: options[key] for key in named if key in options}
    if "config" in options:
        settings["config_ini"] = _OWN_CONFIG
    spec = EthosUCompileSpec(context.chip, extra_flags=flags, **settings)
    if folder := options.get("intermediates"):
        spec.dump_intermediate_artifacts_to(folder)
    if mode := options.get("debug_mode"):
        spec.dump_debug_info(EthosUCompileSpec.DebugMode[mode.upper()])
    return spec


def compiler_settings(compile_spec: Any) -> Sequence[str]:
    """The chip, the system and the options, as Vela hands them to its compiler."""
    found: list[str] = []

    def keep(_: Callable[..., Any], arch: Any, file: str, *settings: Any) -> None:
        found.extend(settings[:3])

    with patches.VELA_PROCESS.wrapped(keep):
        try:
            vela.main([*" ".join(compile_spec.compiler_flags).split(), "unread.tosa"])
        except (VelaError, KeyError, ValueError) as error:
            raise PasskitError(
                f"Vela refuses the board's settings ({getattr(error, 'data', error)}). Choose a "
                "system_config and a memory_mode that suit each other, or mend the config."
            ) from error
    return found


def run_vela(context: Context, main: Callable[..., Any], arguments: Sequence[str]) -> Any:
    """In place of Vela's ``main``: it gets the user's config, and may not end the process."""
    if context.partitioner is not None:
        return _quietly(main, arguments)
    if dumps := context.options.get("intermediates"):  # The backend has split it at its spaces.
        words = " ".join(arguments).replace(dumps, "\0").split(" ")
        arguments = [word.replace("\0", dumps) for word in words]
    with tempfile.TemporaryDirectory() as folder:
        if config := context.options.get("config"):
            with (file := Path(folder, "board.ini")).open("w", encoding="utf-8") as text:
                merged_config(config).write(text, space_around_delimiters=False)
            arguments = [word.replace(_OWN_CONFIG, str(file)) for word in arguments]
        try:
            return _quietly(main, list(arguments))
        except SystemExit as error:  # From its parser, which has printed why.
            flags = " ".join(context.options.get("extra_flags", arguments))
            raise PasskitError(f"Vela refuses the flags {flags}. See vela --help.") from error


def fast_scratch_bytes(arguments: Sequence[str]) -> int:
    """From what Vela has written. Only with a dedicated SRAM is that a region of its own."""
    flag = "--output-dir="
    folders = [Path(word.removeprefix(flag)) for word in arguments if word.startswith(flag)]
    for file in (file for folder in folders[-1:] for file in folder.glob("*_vela.npz")):
        with np.load(file) as raw:
            if raw["scratch_fast_region"] != raw["scratch_region"]:
                return int(raw["scratch_fast_size"])
    return 0


def _quietly(main: Callable[..., Any], arguments: Sequence[str]) -> Any:
    """Vela's summary goes to the log. What it says of a failure, or was asked for, is printed."""
    if any(word.startswith(_ASKS_FOR_OUTPUT) for word in arguments):
        return main(arguments)
    printed, has_failed = io.StringIO(), True
    try:
        with contextlib.redirect_stdout(printed):
            has_failed = bool(status := main(arguments))
        return status
    finally:
        if has_failed:
            print(printed.getvalue(), end="")
        else:
            _LOG.info("%s", printed.getvalue())
