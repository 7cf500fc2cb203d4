"""One pass in its place in a plan."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import PassSpec, Stage, resolve

_PROGRAM_NAME = re.compile(r"ep|(\w+_)?prog(ram)?")


@dataclass(frozen=True)
class Step:
    """A spec, with its stage, the distribution that ships it, and why it stands where it does.

    Attributes:
        depth: 0 before partitioning, and from 1 the place of its seam among the target's.
    """

    spec: PassSpec
    stage: Stage
    distribution: str
    version: str
    placement: str = ""
    depth: int = 0

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def owner(self) -> str:
        return f"{self.distribution} {self.version}".strip()

    @property
    def takes_program(self) -> bool:
        """Whether `build` needs the program that the pass will run on."""
        return _program_parameter(resolve(self.spec.factory), self.spec.options) is not None

    def build(self, program: Any = None) -> Any:
        """A fresh pass object, so that no state leaks from one program to the next."""
        factory, options = resolve(self.spec.factory), self.spec.options
        parameter = _program_parameter(factory, options)
        if parameter is None:
            return factory(**options) if _is_factory(factory, options) else factory
        if program is None:
            raise PasskitError(
                "its factory needs an ExportedProgram; give pre_quant the program, not its module"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            return factory(program, **options)
        return factory(**{parameter.name: program}, **options)


def _program_parameter(factory: Any, options: Mapping[str, Any]) -> inspect.Parameter | None:
    """The required parameter that its name or annotation shows to be for the program."""
    if not (isinstance(factory, type | functools.partial) or inspect.isroutine(factory)):
        return None  # An instance is a ready pass, whatever its __call__ takes.
    for parameter in inspect.signature(factory).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or parameter.default is not parameter.empty or parameter.name in options:
            continue
        if parameter.annotation is parameter.empty:
            if _PROGRAM_NAME.fullmatch(parameter.name):
                return parameter
        elif "ExportedProgram" in str(parameter.annotation):
            return parameter
    return None


def _is_factory(found: Any, options: Mapping[str, Any]) -> bool:
    """An address may also name a ready pass: an instance, or a function of the graph module."""
    try:
        inspect.signature(found).bind(**options)
    except TypeError:
        return isinstance(found, type) or bool(options)
    return True
