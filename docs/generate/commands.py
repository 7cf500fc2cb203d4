"""The command line's own help."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from docs.generate.markdown import code, table
from et_passkit.cli import app


def page() -> Iterator[str]:
    yield "# Commands"
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        yield from (f"## et-passkit {name}", inspect.cleandoc(command.help))
        rows = (
            (code([*one.opts, *one.secondary_opts]), one.metavar or "", one.help or "")
            for one in command.params
        )
        yield table(("Argument", "Takes", "Meaning"), rows)
