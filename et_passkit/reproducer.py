"""A reproducer folder: all that one pass needs to fail again.

reproducer.json   the format's version, the pass, the plan, the error, the package versions
program.pt2       the program just before the pass
inputs.pt         its inputs, as a flat list
extras.pt         what the program's format loses: annotations, and the passes' options
"""

from __future__ import annotations

import itertools
import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import importlib_metadata
import torch
from executorch import exir
from torch.export import ExportedProgram
from torch.fx import GraphModule

from et_passkit.engine import internals
from et_passkit.engine.comparison import notes_of
from et_passkit.engine.program import Program
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.errors import PassError, PasskitError, one_line
from et_passkit.files import staged
from et_passkit.planning import Plan
from et_passkit.report import read_versioned
from et_passkit.step import Step

FORMAT = "et-passkit reproducer"
VERSION = 1
_MANIFEST = "reproducer.json"


@dataclass(frozen=True)
class Reproducer:
    manifest: dict[str, Any]
    program: ExportedProgram
    inputs: Sequence[Any]
    options: dict[str, dict[str, Any]]

    @classmethod
    def of(
        cls, plan: Plan, step: Step, program: Program, inputs: Sequence[Any], error: PassError
    ) -> Reproducer:
        packages = ("et-passkit", "executorch", "torch")
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "target": plan.target,
            "pass": step.name,
            "stage": step.stage,
            "scope": program.scope,
            "dialect": "edge" if program.is_edge else "aten",
            "captured_module": program.exported is None,
            "plan": [other.name for other in plan.steps],
            "error": str(error),
            "versions": {
                "python": platform.python_version(),
                **{name: importlib_metadata.version(name) for name in packages},
                **{other.distribution: other.version for other in plan.steps},
            },
        }
        options = {other.name: dict(other.spec.options) for other in plan.steps}
        return cls(manifest, program.exported or _export(program, inputs), inputs, options)

    def write_inside(self, parent: str | PathLike[str]) -> Path:
        """Write a new folder that is named after the pass."""
        Path(parent).mkdir(parents=True, exist_ok=True)
        names = (f"{self.manifest['pass']}-{count}" for count in itertools.count(1))
        return self.write(
            next(Path(parent, name) for name in names if not Path(parent, name).exists())
        )

    def write(self, folder: Path) -> Path:
        program = Program(self.program)._fork()
        program._generate_code()
        notes = [
            {node.name: notes_of(node) for node in module.graph.nodes if notes_of(node)}
            for module in program.modules()
        ]
        with staged(folder) as draft:
            draft.mkdir()
            (draft / _MANIFEST).write_text(json.dumps(self.manifest, indent=1), encoding="utf-8")
            save = exir.save if self.manifest["dialect"] == "edge" else torch.export.save
            save(program.source, draft / "program.pt2")
            torch.save(list(self.inputs), draft / "inputs.pt")
            torch.save({"annotations": notes, "options": self.options}, draft / "extras.pt")
        return folder

    @classmethod
    def read(cls, folder: Path) -> Reproducer:
        if not (folder / _MANIFEST).is_file():
            inside = sorted(str(path.parent) for path in folder.glob(f"*/{_MANIFEST}"))
            advice = (
                f"Name one of {', '.join(inside)}"
                if inside
                else "Name the folder that the error gave"
            )
            raise PasskitError(f"{folder} is no reproducer: it has no {_MANIFEST}. {advice}.")
        manifest = read_versioned((folder / _MANIFEST).read_bytes(), FORMAT, VERSION)
        try:
            load = internals.load_edge if manifest["dialect"] == "edge" else torch.export.load
            program = load(folder / "program.pt2")
            inputs = torch.load(folder / "inputs.pt", weights_only=True)
            # Annotations are any objects that passes chose, so a reproducer is trusted like code.
            extras = torch.load(folder / "extras.pt", weights_only=False)
        except Exception as error:
            raise PasskitError(
                f"The reproducer {folder} cannot be read ({one_line(error)}). Copy the whole "
                f"folder again; it was written with {manifest.get('versions')}."
            ) from error
        for module, notes in zip(Program(program).modules(), extras["annotations"], strict=True):
            for node in module.graph.nodes:
                node.meta.update(notes.get(node.name, {}))
        return cls(manifest, program, inputs, extras["options"])

    def subject(self) -> GraphModule | ExportedProgram:
        """The program, as the kind of object that the pass was given."""
        captured = self.manifest["captured_module"]
        return self.program.module(check_guards=False) if captured else self.program


def _export(captured: Program, inputs: Sequence[Any]) -> ExportedProgram:
    flat = captured._fork()
    internals.take_flat_inputs(flat.graph)
    flat._generate_code()
    module = GraphModule(flat.module, flat.graph)
    program = torch.export.export(
        module, tuple(inputs), dynamic_shapes=dynamic_shapes_of(captured, inputs)
    )
    notes = {node.name: notes_of(node) for node in captured.graph.nodes}
    for node in program.graph.nodes:
        origin = next(iter(node.meta.get("from_node", ())), None)
        node.meta.update(notes.get(origin.name if origin else node.name, {}))
    return program
