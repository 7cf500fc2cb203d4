"""``et-passkit new-plugin``"""

from __future__ import annotations

import re
import shlex
import string
import unicodedata
from pathlib import Path

from et_passkit import PasskitError, __version__
from et_passkit.planning.discovery import discover
from et_passkit.reporting.files import staged

_TEMPLATE = Path(__file__).with_name("plugin_template")
_FILES = {
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "hooks.py.in": "$package/__init__.py",
    "fuse_silu.py.in": "$package/fuse_silu.py",
    "test_plugin.py.in": "tests/test_$package.py",
}
# These follow the others, also within one file.
_BACKEND_FILES = {
    "backend/README.md.in": "README.md",
    "backend/hooks.py.in": "$package/__init__.py",
    **{
        f"backend/{part}.py.in": f"$package/{part}.py"
        for part in ("compiler", "partitioner", "presets", "simulator", "toolchain")
    },
    "backend/test_backend.py.in": "tests/test_${package}_backend.py",
}


def new_plugin(typed: str, parent: Path, has_backend: bool = False) -> None:
    name = _distribution_safe(typed)
    folder = parent / f"et-passkit-{name}"
    if folder.exists():
        raise PasskitError(f"{folder} exists already. Remove it, or choose another name.")
    if owner := next((plugin for plugin in discover() if plugin.name == name), None):
        raise PasskitError(f"The target {name} belongs to {owner}. Choose another name.")
    imports = "Part, PassSpec, Preset, Target" if has_backend else "PassSpec"
    fields = {
        "name": name,
        "package": f"et_passkit_{name.replace('-', '_')}",
        "host": __version__,
        "imports": f"Context, {imports}, hookimpl",
        "backend": f"{'Npu' * name[0].isdigit()}{name.title().replace('-', '')}Backend",
    }
    with staged(folder) as draft:
        for template, place in (_FILES | _BACKEND_FILES if has_backend else _FILES).items():
            text = string.Template((_TEMPLATE / template).read_text(encoding="utf-8"))
            file = draft / string.Template(place).substitute(fields)
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a", encoding="utf-8") as written:
                written.write(text.substitute(fields))
        (draft / fields["package"] / "py.typed").touch()
    print(f"Wrote {folder}. Next:")
    print(f"  pip install -e {shlex.quote(f'./{folder}[testing]')}\n  et-passkit check {name}")


def _distribution_safe(typed: str) -> str:
    """Distribution names are ASCII, so accents are dropped and separators become hyphens."""
    letters = (
        c for c in unicodedata.normalize("NFKD", typed.casefold()) if not unicodedata.combining(c)
    )
    name = re.sub(r"[\s_-]+", "-", "".join(letters)).strip("-").removeprefix("et-passkit-")
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name):
        raise PasskitError(
            f"{typed!r} cannot name a plugin. Use Latin letters, digits and hyphens."
        )
    return name
