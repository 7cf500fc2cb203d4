"""A reproducer folder: all that one pass, or a backend, needs to fail again.

reproducer.json   the format's version, the pass, the plan, the error, the package versions
program.pt2       the program just before the pass or the backend
inputs.pt         its inputs, as a flat list
extras.pt         what the program's format loses: annotations, and the passes' options
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import importlib_metadata
import msgspec
import torch
from executorch import exir
from torch.export import ExportedProgram
from torch.fx import GraphModule

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import Scope, Stage, resolve
from et_passkit.engine import forks, internals
from et_passkit.engine.annotations import annotations_of
from et_passkit.engine.program import Program
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.planning.catalog import catalog
from et_passkit.planning.schedule import Schedule
from et_passkit.reporting.files import staged
from et_passkit.reporting.formats import Format

_FORMAT = Format("et-passkit reproducer", 2)
_MANIFEST = "reproducer.json"
# Where earlier releases kept the public classes that a pickled annotation or option may be of.
_MOVED = {
    f"et_passkit.{name}" for name in "errors spec step observer records contracts.spec".split()
}
_RENAMED = {("et_passkit.engine.quantization", "Grid"): "QuantParams"}


class Manifest(msgspec.Struct, rename={"pass_name": "pass"}):
    """What ``reproducer.json`` holds.

    Attributes:
        limit_db: Set if it is the backend that fails, by staying below this SQNR against PyTorch.
            In the stage ``pre_quant`` that is its quantizer's passes, else its whole lowering.
    """

    target: str
    pass_name: str
    stage: Stage
    scope: Scope
    dialect: Literal["aten", "edge"]
    captured_module: bool
    plan: list[str]
    error: str
    versions: dict[str, str]
    limit_db: float | None = None
    target_options: dict[str, Any] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class Reproducer:
    manifest: Manifest
    program: ExportedProgram
    inputs: Sequence[Any]
    options: dict[str, dict[str, Any]]

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        name: str,
        stage: Stage,
        program: Program,
        inputs: Sequence[Any],
        error: str,
        limit_db: float | None = None,
    ) -> Reproducer:
        packages = ("et-passkit", "executorch", "torch")
        manifest = Manifest(
            target=schedule.catalog.name,
            pass_name=name,
            stage=stage,
            scope=program.scope,
            dialect="edge" if program.is_edge else "aten",
            captured_module=program.exported is None,
            plan=[other.name for other in schedule.steps],
            error=error,
            versions={
                "python": platform.python_version(),
                **{name: importlib_metadata.version(name) for name in packages},
                **{other.distribution: other.version for other in schedule.steps},
            },
            limit_db=limit_db,
            target_options=dict(schedule.catalog.context.options),
        )
        options = {other.name: dict(other.spec.options) for other in schedule.steps}
        return cls(manifest, program.exported or _export(program, inputs), inputs, options)

    def write_inside(self, parent: str | PathLike[str]) -> Path:
        """Write a new folder that is named after the pass."""
        Path(parent).mkdir(parents=True, exist_ok=True)
        names = (f"{self.manifest.pass_name}-{count}" for count in itertools.count(1))
        return self.write(
            next(Path(parent, name) for name in names if not Path(parent, name).exists())
        )

    def write(self, folder: Path) -> Path:
        program = Program(forks.runnable_copy(self.program))
        by_module = [
            {node.name: annotations_of(node) for node in module.graph.nodes if annotations_of(node)}
            for module in program.modules()
        ]
        with staged(folder) as draft:
            draft.mkdir()
            (draft / _MANIFEST).write_text(_FORMAT.dump(self.manifest), encoding="utf-8")
            save = exir.save if self.manifest.dialect == "edge" else torch.export.save
            save(program.source, draft / "program.pt2")
            torch.save(list(self.inputs), draft / "inputs.pt")
            torch.save({"annotations": by_module, "options": self.options}, draft / "extras.pt")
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
        manifest = _FORMAT.load((folder / _MANIFEST).read_bytes(), Manifest)
        _define_operators(manifest)
        try:
            load = internals.load_edge if manifest.dialect == "edge" else torch.export.load
            program = load(folder / "program.pt2")
            inputs = torch.load(folder / "inputs.pt", weights_only=True)
            # Annotations are any objects that passes chose, so a reproducer is trusted like code.
            unpickling = SimpleNamespace(**vars(pickle) | {"Unpickler": _Unpickler})
            extras = torch.load(folder / "extras.pt", pickle_module=unpickling, weights_only=False)
        except Exception as error:
            raise PasskitError(
                f"The reproducer {folder} cannot be read ({one_line(error)}). Copy the whole "
                f"folder again; it was written with {manifest.versions}."
            ) from error
        for module, by_name in zip(Program(program).modules(), extras["annotations"], strict=True):
            for node in module.graph.nodes:
                node.meta.update(by_name.get(node.name, {}))
        return cls(manifest, program, inputs, extras["options"])

    def subject(self) -> GraphModule | ExportedProgram:
        """The program, as the kind of object that the pass was given."""
        captured = self.manifest.captured_module
        return self.program.module(check_guards=False) if captured else self.program


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        name = _RENAMED.get((module, name), name)
        return super().find_class("et_passkit" if module in _MOVED else module, name)


def _define_operators(manifest: Manifest) -> None:
    """The program may have operators that only the module of an earlier pass defines."""
    with contextlib.suppress(PasskitError, ImportError):  # The replay will say what is missing.
        earlier = itertools.takewhile(manifest.pass_name.__ne__, manifest.plan)
        installed = {step.name: step for step in catalog(manifest.target).steps}
        for name in filter(installed.__contains__, earlier):
            resolve(installed[name].spec.factory)


def _export(captured: Program, inputs: Sequence[Any]) -> ExportedProgram:
    flat = forks.fork(captured)
    internals.take_flat_inputs(flat.graph)
    forks.generate_code(flat)
    module = GraphModule(flat.module, flat.graph)
    program = torch.export.export(
        module, tuple(inputs), dynamic_shapes=dynamic_shapes_of(captured, inputs)
    )
    by_name = {node.name: annotations_of(node) for node in captured.graph.nodes}
    for node in program.graph.nodes:
        origin = next(iter(node.meta.get("from_node", ())), None)
        node.meta.update(by_name.get(origin.name if origin else node.name, {}))
    return program
