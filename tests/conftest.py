import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a plugin from source text, the way pip leaves one: a module and its metadata."""
    modules = []

    def install(name, source, distribution=None, requires="et-passkit"):
        distribution = distribution or f"et-passkit-{name}"
        module = distribution.replace("-", "_")
        folder = tmp_path / f"site-{len(modules)}"
        (info := folder / f"{module}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(
            f"Name: {distribution}\nVersion: 1.0\nRequires-Dist: {requires}\n"
        )
        (info / "entry_points.txt").write_text(f"[et_passkit]\n{name} = {module}\n")
        header = "from et_passkit import PassSpec, Target, hookimpl\n"
        (folder / f"{module}.py").write_text(header + textwrap.dedent(source))
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        modules.append(module)
        return folder

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def offer(install):
    """Install a plugin whose hooks return the specs written in each keyword's text."""

    def offer(name, distribution=None, **hooks):
        source = (
            f"@hookimpl\ndef {hook}(context):\n    return [{specs}]\n"
            for hook, specs in hooks.items()
        )
        return install(name, "".join(source), distribution)

    return offer
