"""Compile the methods of one model together, so that the file has their weights once."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.backends.qualcomm.serialization.qc_schema_serialize import (
    flatbuffer_to_option,
    option_to_flatbuffer,
)
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from et_passkit_qualcomm import patches

_FIRST_THAT_SHARES = 73  # HTP's version.


@contextmanager
def graphs_kept(graphs: list[ExportedProgram]) -> Iterator[None]:
    """Each delegate as the backend gets it, behind the passes at its seam."""

    def keep(run: Callable[..., Any], manager: Any, program: Any, **options: Any) -> Any:
        graphs.append(copy.deepcopy(program))
        return run(manager, program, **options)

    with patches.KEPT_GRAPHS.wrapped(keep):
        yield


def compiled_together(
    graphs: Mapping[str, Sequence[ExportedProgram]], specs: Sequence[CompileSpec]
) -> list[bytes] | None:
    """For each position among a method's delegates, one binary with the graphs of all methods."""
    options = flatbuffer_to_option(specs[0].value)
    if options.soc_info.htp_info.htp_arch < _FIRST_THAT_SHARES:
        return None
    options.backend_options.htp_options.use_weight_sharing = True
    shared = [CompileSpec(specs[0].key, option_to_flatbuffer(options))]
    with QnnManagerContext(dict.fromkeys(graphs, shared)):
        results = QnnBackend.preprocess_multimethod(
            {name: list(own) for name, own in graphs.items()},
            {name: [shared] * len(own) for name, own in graphs.items()},
        )
    return [result.processed_bytes for result in next(iter(results.values()))]
