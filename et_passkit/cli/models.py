"""Turn the MODEL argument into a model and its example."""

from __future__ import annotations

import os
import pkgutil
import runpy
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import canonical
from et_passkit.planning.parts import Parts

if TYPE_CHECKING:
    from et_passkit.lowering.capturing import Source

_HOW = "Write one with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def has_loader(argument: str, parts: Parts) -> bool:
    """A file, or a module in this folder, of a loader's name stays what it is."""
    prefix, colon, _ = argument.partition(":")
    is_own = Path(argument).exists() or (_is_function(argument) and Path(f"{prefix}.py").exists())
    return bool(colon) and canonical(prefix) in parts.offers["loader"] and not is_own


def weight_files(argument: str) -> list[Path]:
    """In a loader's folder, those that native code reads, unseen by `files_read`."""
    folder = Path(argument.partition(":")[2].strip() or os.devnull).expanduser()
    files = folder.iterdir() if folder.is_dir() else ()
    return [f for f in files if f.suffix.lower() in _CHECKPOINTS or f.name == "tokenizer.json"]


def check_model(argument: str) -> None:
    """Reject what is plainly wrong, before the seconds that importing torch takes."""
    if _is_function(argument):
        return
    path = Path(argument)
    if not path.is_file():
        state = "is a folder" if path.is_dir() else "does not exist"
        raise PasskitError(
            f"The model {path} {state}. Give a .pt2 file, module:function or hf:NAME."
        )
    names = set()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {PurePosixPath(name).name for name in archive.namelist()}
    if "archive_format" in names:
        return
    if "data.pkl" in names or path.suffix.lower() in _CHECKPOINTS:
        raise PasskitError(f"{path} is a checkpoint, not an exported program. {_HOW}")
    raise PasskitError(f"{path} is truncated, or is not an exported program. {_HOW}")


def model_file(argument: str) -> Path:
    """The .pt2 or the .py that the argument names. For a module's name it is no file."""
    return Path(argument.strip().rpartition(":")[0] if _is_function(argument) else argument)


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Collects what a model is built from: the modules that it imports, the files that it opens."""
    found: set[Path] = set()
    is_open = True

    def notice(event: str, arguments: tuple[Any, ...]) -> None:
        if is_open and event == "open" and isinstance(arguments[0], str | os.PathLike):
            found.add(Path(arguments[0]).absolute())

    known = set(sys.modules)
    sys.addaudithook(notice)  # It cannot be removed, only made idle.
    try:
        yield found
    finally:
        is_open = False
    # Where the bytecode is cached, an import does not open the source.
    imported = (
        getattr(sys.modules[name], "__dict__", {}).get("__file__")
        for name in sys.modules.keys() - known
    )
    found.update(Path(file) for file in imported if isinstance(file, str))


def load_model(argument: str) -> tuple[Source, dict[str, Any] | None]:
    """Also its constant methods."""
    import torch

    from et_passkit.lowering.capturing import Source

    if not _is_function(argument):
        try:
            with Path(argument).open("rb") as file:  # By name, torch insists on the suffix .pt2.
                return Source(torch.export.load(file)), None
        except Exception as error:
            raise PasskitError(
                f"{argument} cannot be loaded ({one_line(error)}). It may be damaged, or use "
                f"operators or a torch that are not installed here. {_HOW}"
            ) from error
    match made := _call(argument):
        case torch.export.ExportedProgram():
            return Source(made), None
        case (torch.nn.Module() | dict() as model, inputs, *constants) if len(constants) < 2:
            return Source(model, inputs), next(iter(constants), None)
    raise PasskitError(
        f"{argument} returned a {type(made).__name__}. It must return (model, example_inputs), "
        "two dictionaries of them by method, or an ExportedProgram."
    )


def _is_function(argument: str) -> bool:
    _, colon, function = argument.strip().rpartition(":")
    return bool(colon) and function.isidentifier() and not Path(argument).exists()


def _call(argument: str) -> Any:
    module, _, function = argument.strip().rpartition(":")
    is_file = module.lower().endswith(".py")
    sys.path.insert(0, str(Path(module).parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(module) if is_file else vars(pkgutil.resolve_name(module))
    except Exception as error:
        raise PasskitError(
            f"{module} cannot be imported ({one_line(error)}). Name a module that imports from "
            "this folder, or a .py file."
        ) from error
    if not callable(names.get(function)):
        raise PasskitError(f"{module} has no function {function}. Name one after the colon.")
    try:
        return names[function]()
    except Exception as error:
        raise PasskitError(
            f"{argument}() failed ({one_line(error)}). It gets no arguments."
        ) from error
