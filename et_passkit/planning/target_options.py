"""Check the user's ``target_options`` against what the target declares."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import Context, canonical, resolve
from et_passkit.contracts.target import Option, Target

SRAM, FLASH = "sram_kib", "flash_kib"
_SIZES = (
    Option(SRAM, "Fail if the model needs more SRAM than this", kind=float),
    Option(FLASH, "Fail if the .pte is larger than this", kind=float),
)
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list of words",
    Path: "a path",
}


def options_of(target: Target) -> dict[str, Option]:
    return {_key(option.name): option for option in (*target.options, *_SIZES)}


def with_target_options(context: Context, target: Target, given: Any) -> Context:
    if not given:
        return context
    declared = options_of(target)
    if not isinstance(given, Mapping):
        raise PasskitError(
            f"target_options is a {type(given).__name__}. Give a dictionary, whose keys are among "
            f"{', '.join(declared)}."
        )
    options = {}
    for name, setting in given.items():
        if (option := declared.get(_key(str(name)))) is None:
            raise PasskitError(
                f"{context.target} has no option {name!r}.{did_you_mean(_key(str(name)), declared)}"
                f" Its options: {', '.join(declared)}."
            )
        if context.partitioner is not None and option not in _SIZES:
            raise PasskitError(
                f"The target is a partitioner, which has its settings already. Set {option.name} "
                "in its compile spec, or name the target instead."
            )
        if setting is not None:
            options[option.name] = _converted(option, setting)
    context = replace(context, options=options)
    if target.check_options is None or context.partitioner is not None:
        return context
    return replace(context, options=dict(resolve(target.check_options)(context)))


def heap_refusal(backend: str) -> str:
    return (
        f"{SRAM} cannot be judged: {backend} takes memory from the heap, by an amount that depends "
        "on the device. Leave the limit out, and measure the heap there."
    )


def _key(name: str) -> str:
    return canonical(name).replace("-", "_")


def _converted(option: Option, setting: Any) -> Any:
    """As plain data. Text, as a command line gives it, is read as the option's kind."""
    import msgspec  # Planning must start quickly where there are no options.

    setting = setting.strip() if isinstance(setting, str) else setting
    try:
        if option.kind is Path:
            return str(Path(setting).expanduser().absolute())
        if option.kind is list:
            words = shlex.split(setting) if isinstance(setting, str) else setting
            return msgspec.convert(words, list[str])
        found: Any = msgspec.convert(setting, option.kind, strict=False)
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        kind = _KINDS.get(option.kind, "text")
        raise PasskitError(f"The option {option.name} is {setting!r}. Give {kind}.") from error
    if option in _SIZES and not 0 < found < math.inf:
        raise PasskitError(f"The option {option.name} is {setting!r}. Give a size above zero.")
    return option.kind(_chosen(option, str(found))) if option.choices else found


def _chosen(option: Option, text: str) -> str:
    spellings = {_key(choice): choice for choice in option.choices}
    if _key(text) not in spellings:
        raise PasskitError(
            f"The option {option.name} is {text!r}.{did_you_mean(text, option.choices)} "
            f"Give one of {', '.join(option.choices)}."
        )
    return spellings[_key(text)]
