"""The board around an Ethos-U, as Vela's configuration describes it. Nothing here imports torch."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from et_passkit import Context, Option, PasskitError, PasskitWarning
from et_passkit_arm.planning.vela_config import (
    SECTIONS,
    ancestry,
    inherited,
    merged_config,
    section_names,
    unknown_keys,
    users_config,
)

OPTIONS = [
    Option("system_config", "A System_Config of Vela's, or of your config: clocks and memories"),
    Option("memory_mode", "A Memory_Mode, such as Shared_Sram, Sram_Only or Dedicated_Sram_384KB"),
    Option("config", "A Vela .ini file. Its sections join those of Arm's own", kind=Path),
    Option("extra_flags", "More flags for Vela, such as --optimise=Size", kind=list),
    Option("max_scratch_size", "Fail if a delegate needs more bytes of scratch", kind=int),
    Option("direct_drive", "For Arm's Linux driver: no Cortex-M kernels", kind=bool),
    Option("intermediates", "A folder for the TOSA graphs and Vela's files", kind=Path),
    Option("debug_mode", "Keep debug information there, in this form", choices=("json", "tosa")),
]
_OWN_FLAGS = {
    "--system-config": "system_config",
    "--memory-mode": "memory_mode",
    "--config": "config",
}
# As ExecuTorch's EthosUCompileSpec chooses them.
_DEFAULTS = {
    "u55": {"system_config": "Ethos_U55_High_End_Embedded", "memory_mode": "Shared_Sram"},
    "u65": {"system_config": "Ethos_U65_High_End", "memory_mode": "Dedicated_Sram_384KB"},
    "u85": {"system_config": "Ethos_U85_SYS_DRAM_Mid", "memory_mode": "Sram_Only"},
}


@dataclass(frozen=True)
class Memory:
    """Where things lie, as far as a rewrite's worth depends on it.

    Attributes:
        has_slow_weights: They lie in flash or DRAM.
        cache_bytes: Where feature maps lie in DRAM, the size of their cache, if it is stated.
        is_scarce: Vela was told to optimise for size.
    """

    has_slow_weights: bool = False
    cache_bytes: int | None = None
    is_scarce: bool = False


def memory_of(context: Context) -> Memory:
    if not (settings := settings_of(context)):
        return Memory()
    flags = settings.get("extra_flags", ())
    is_scarce = _values(flags, "--optimise")[-1:] == ["Size"]
    mode, system = (f"{SECTIONS[key]}.{settings[key]}" for key in ("memory_mode", "system_config"))
    config = merged_config(settings.get("config"))

    def is_outside_sram(area: str) -> bool:
        port = inherited(config, mode, area) or "Axi0"
        return (inherited(config, system, f"{port.lower()}_port") or "Sram") != "Sram"

    stated = _values(flags, "--arena-cache-size")
    size = stated[-1] if stated else inherited(config, mode, "arena_cache_size") or ""
    cache_bytes = int(size) if size.isdecimal() and is_outside_sram("arena_mem_area") else None
    return Memory(is_outside_sram("const_mem_area"), cache_bytes, is_scarce)


def checked(context: Context) -> dict[str, Any]:
    """The options with Vela's own spellings, and with what a user's file leaves no doubt about."""
    options = dict(context.options)
    if not (given := [option.name for option in OPTIONS if option.name in options]):
        return options
    if not (defaults := _defaults(context)):
        raise PasskitError(f"{given[0]} is for an Ethos-U. Name one, as in 'arm:ethos-u55-128'.")
    for flag in options.get("extra_flags", ()):
        for option in (option for own, option in _OWN_FLAGS.items() if _values([flag, ""], own)):
            raise PasskitError(f"extra_flags has {flag}. Give that as the option {option}.")
        if len(flag.split()) != 1:
            raise PasskitError(
                f"ExecuTorch would split the flag {flag!r} at its space. Give each word by itself."
            )
    if options.get("max_scratch_size", 1) < 1:
        raise PasskitError("max_scratch_size is a number of bytes. Give one above zero.")
    if "debug_mode" in options and "intermediates" not in options:
        raise PasskitError("debug_mode writes into a folder. Name one in intermediates.")
    own = users_config(options["config"]) if "config" in options else None
    if own and (unknown := unknown_keys(own)):
        warnings.warn(
            f"Vela will ignore {', '.join(unknown)} in {options['config']}. Check the spelling.",
            PasskitWarning,
            stacklevel=2,
        )
    for key, kind in SECTIONS.items():
        users = section_names(own, kind) if own else []
        if key not in options and users and defaults[key] not in users:
            if len(users) > 1:
                raise PasskitError(f"{options['config']} has {', '.join(users)}. Set {key} to one.")
            options[key] = users[0]
        if key in options:
            known = section_names(merged_config(options.get("config")), kind)
            options[key] = _spelled(key, options[key], known)
    require_consistent(replace(context, options=options))
    return options


def require_consistent(context: Context) -> None:
    """Vela would compile for the chip that the flags name last, or with another chip's memories."""
    if not (settings := settings_of(context)):
        return
    for chip in _values(settings.get("extra_flags", ()), "--accelerator-config"):
        if chip != context.chip:
            raise PasskitError(
                f"The flags ask Vela for {chip}, and the target is {context.chip}. Leave the flag "
                "out, and name the chip in the target."
            )
    system, config = settings["system_config"], merged_config(settings.get("config"))
    for section in ancestry(config, f"{SECTIONS['system_config']}.{system}"):
        if (family := re.search(r"Ethos_(U\d\d)_", section)) and family[1].lower() not in str(
            context.chip
        ):
            raise PasskitError(
                f"The system_config {system} describes an Ethos-{family[1]}, and the target is "
                f"{context.chip}. Give one such as {_defaults(context)['system_config']}."
            )


def is_for_linux(flags: Sequence[str]) -> bool:
    """Whether the command stream is for Arm's Linux driver, beside which no Cortex-M runs."""
    return _values(flags, "--cop-format")[-1:] == ["COP2"]


def _values(flags: Sequence[str], name: str) -> list[str]:
    """What a flag is set to: in one word or two, and by any start of its name, as Vela allows."""
    words = re.split(r"[ =]", " ".join(flags))
    pairs = itertools.pairwise(words)
    return [value for flag, value in pairs if len(flag) > 3 and name.startswith(flag)]


def settings_of(context: Context) -> dict[str, Any]:
    """From the options, or from a partitioner's flags."""
    settings = _defaults(context) and {**_defaults(context), **context.options}
    flags = getattr(getattr(context.partitioner, "compile_spec", None), "compiler_flags", None)
    if settings and flags:
        settings |= {key: text for own, key in _OWN_FLAGS.items() for text in _values(flags, own)}
        settings["extra_flags"] = flags
        if not Path(settings.get("config", "")).is_file():
            settings.pop("config", None)
    return settings


def _defaults(context: Context) -> dict[str, Any]:
    return next((own for family, own in _DEFAULTS.items() if family in (context.chip or "")), {})


def _spelled(key: str, text: str, known: Sequence[str]) -> str:
    alike = [name for name in known if name.casefold() == text.replace("-", "_").casefold()]
    if text in known or not known:  # Without Vela, lowering says what is missing.
        return text
    if not alike:
        raise PasskitError(f"There is no {key} {text!r}. Give one of {', '.join(known)}.")
    return alike[-1]
