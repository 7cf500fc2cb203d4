"""``et-passkit replay`` and ``et-passkit check``"""

from __future__ import annotations

import importlib.util
import json
import os
import tempfile
import textwrap
from pathlib import Path

import typer

import et_passkit
from et_passkit import PasskitError
from et_passkit.cli.terminal import working

_MOST_PROCESSES = 8  # Each takes about a gigabyte, and there are only some forty models.


def replay(folder: Path, shrink: bool, verbose: bool) -> None:
    if not folder.is_dir():
        raise PasskitError(f"{folder} is no folder. Name the reproducer that the error gave.")
    if shrink:
        with working(verbose) as say:
            say("Shrinking")
            folder = et_passkit.shrink(folder)
            from et_passkit.running.reproducer import Reproducer

            graph = Reproducer.read(folder).program.graph
        calls = [node.name for node in graph.nodes if node.op == "call_function"]
        print(f"Wrote {folder}, with these nodes: {', '.join(calls)}")
    with working(verbose) as say:
        say("Replaying")
        report = et_passkit.replay(folder)
    print(f"{report}\nThe pass no longer fails." if report.passes else "It no longer fails.")


def check(name: str, graphs: int, as_json: bool, verbose: bool) -> None:
    if importlib.util.find_spec("hypothesis") is None:
        raise PasskitError("check needs Hypothesis. Install et-passkit with its extra, [testing].")
    with working(verbose, narrates=True) as say, tempfile.TemporaryDirectory() as caches:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", caches)  # Not the user's folder.
        import torch

        from et_passkit.testing import check_plugin

        torch.set_num_threads(1)  # The models are tiny, and OpenMP's threads do not survive a fork.
        findings = check_plugin(
            name,
            graphs=graphs,
            processes=min(os.cpu_count() or 1, _MOST_PROCESSES),
            progress=lambda done, total: say(f"Checking {name}", done, total),
        )
    if as_json:
        print(json.dumps(findings, indent=1))
    else:
        for title, found in findings.items():
            print(f"{'FAILED' if found else 'ok':6} {title}")
            for finding in found:
                print(textwrap.indent(finding, " " * 7))
    if any(findings.values()):
        raise typer.Exit(1)
