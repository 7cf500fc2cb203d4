"""Write the manual's reference from docstrings, the catalog and the command line.

``make docs`` runs this, and a test fails if a page is out of date.
"""

from __future__ import annotations

from docs.generate import api, catalog, commands, passes

_NOTICE = "<!-- Written by docs/generate. Edit the source, and run make docs. -->"


def pages() -> dict[str, str]:
    made = {
        "api.md": api.host(),
        "commands.md": commands.page(),
        "engine.md": api.engine(),
        "passes.md": passes.page(),
        "reference.md": catalog.page(),
        "wrapped.md": catalog.wrapped(),
    }
    return {
        name: "\n\n".join([_NOTICE, *filter(None, parts)]) + "\n" for name, parts in made.items()
    }
