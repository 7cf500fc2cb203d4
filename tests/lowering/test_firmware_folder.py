"""The folder of `write_firmware`, built against the installed package and run by its own test."""

import re
import shutil
import subprocess
from pathlib import Path

import executorch.version
import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import PasskitError, Report
from et_passkit.testing import Case
from support import U85

pytestmark = [
    pytest.mark.main_version,  # Older packages have no libraries.
    pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="no C++ tools"),
]
PACKAGE = Path(executorch.version.__file__).parent


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def outcome(folder):
    """The status and the words of ctest."""
    strict = [f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Werror" for language in ("C", "CXX")]
    for command in (
        ("cmake", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={PACKAGE}", *strict),
        ("cmake", "--build", folder / "build"),
    ):
        status, said = run(*command)
        assert not status, said
    return run("ctest", "--test-dir", folder / "build", "--verbose")


def passing(edge, folder):
    """The header's numbers, of a folder whose test has passed."""
    et_passkit.write_firmware(edge, folder, "Net")
    status, said = outcome(folder)
    assert not status and "PASSED" in said, said
    defined = re.findall(r"#define NET_(\w+) (\d+)\b", (folder / "net_sizes.h").read_text())
    return {name: int(number) for name, number in defined}


def replaced(file, old, new):
    text, count = re.subn(old, new, file.read_text())
    assert count
    file.write_text(text)


class Counter(nn.Module):
    def __init__(self, owner=None):
        super().__init__()
        self.register_buffer("total", torch.arange(4.0) if owner is None else owner.total)

    def forward(self, x):
        return self.total.add_(x.abs()) * 2


def test_methods_keep_their_own_state_and_share_what_the_model_shares(tmp_path):
    first = Counter()
    models = {
        "add": first,
        "other": nn.Linear(64, 64),
        "Add more": Counter(first),
        "own": Counter(),
    }
    examples = {name: (torch.randn(64 if name == "other" else 4),) for name in models}
    edge = et_passkit.lower(models, examples, "core", constant_methods={"rate": 8})
    sizes = passing(edge, tmp_path / "with spaces é")
    assert sizes["ADD_BUFFER1_IS_SHARED"] and not sizes["ADD_BUFFER0_IS_SHARED"]
    assert sizes["ADD_BUFFER1_OFFSET"] == sizes["ADD_MORE_BUFFER1_OFFSET"]
    assert Report.from_json(edge.report.to_json()).firmware == edge.report.firmware


def test_unshared_methods_do_not_take_turns_with_one_arena(tmp_path):
    models, examples = {"count": Counter(), "other": nn.Linear(64, 64)}, {"count": 4, "other": 64}
    edge = et_passkit.lower(models, {k: (torch.randn(n),) for k, n in examples.items()}, "xnnpack")
    sizes = passing(edge, tmp_path)
    assert sizes["ARENA_BYTES"] >= sizes["COUNT_BUFFER0_BYTES"] + sizes["OTHER_BUFFER0_BYTES"]
    replaced(tmp_path / "net_api.cpp", r"net_arena \+ kGuard \+ \d+", "net_arena + kGuard")
    assert "FAILED" in outcome(tmp_path)[1]


def test_written_inputs_temporary_memory_and_dynamic_sizes(tmp_path):
    class Awkward(nn.Module):
        def forward(self, x, written, image, factor):
            written.add_(factor)
            small = functional.interpolate(image, (5, 90), mode="bicubic", antialias=True)
            return *x.topk(3), small, x.half(), x.shape[0], written > 0

    image = torch.randn(1, 2, 40, 30)
    inputs = torch.randn(2, 300), torch.randn(3), image, 2
    shapes = {0: torch.export.Dim("rows", max=32)}, None, None, None
    sizes = passing(et_passkit.lower(Awkward(), inputs, "core", dynamic_shapes=shapes), tmp_path)
    assert (sizes["OUTPUT_COUNT"], sizes["OUTPUT0_IS_INPUT"]) == (7, 1)
    assert (sizes["INPUT0_ELEMENTS"], sizes["OUTPUT1_ELEMENTS"]) == (32 * 300, 32 * 3)
    assert not sizes["USES_HEAP"]
    replaced(tmp_path / "net_sizes.h", r"SCRATCH_BYTES \d+", "SCRATCH_BYTES 1024")
    assert "The run failed" in outcome(tmp_path)[1]


def test_topk_gets_just_its_queue(tmp_path):
    edge = et_passkit.lower(*Case("", lambda m, x: x.topk(2, 0), (500, 3)).build(), "core")
    assert passing(edge, tmp_path)["SCRATCH_BYTES"] == 500 * 16


def test_a_project_of_the_users_links_the_library(tmp_path):
    et_passkit.write_firmware(
        et_passkit.lower(nn.ReLU(), (torch.ones(2),), "core"), tmp_path / "in"
    )
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.19)
        project(own C CXX)
        add_subdirectory(in)
        add_executable(own main.c)
        target_link_libraries(own model_firmware)
        enable_testing()
        add_test(NAME own COMMAND own)
    """)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "model_api.h"
        int main(void) {
            if (!model_run(MODEL_METHOD_FORWARD) || model_init()) return 1;
            float *x = model_input(MODEL_METHOD_FORWARD, 0);
            x[0] = -1, x[1] = 7;
            if (model_input(MODEL_METHOD_FORWARD, 1) || model_run(MODEL_METHOD_FORWARD)) return 1;
            const float *y = model_output(MODEL_METHOD_FORWARD, 0, NULL);
            printf("got %g and %g", y[0], y[1]);
        }
    """)
    assert "got 0 and 7" in outcome(tmp_path)[1]


def test_the_api_feeds_codes_of_state_back_on_xnnpack(tmp_path):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(6, 3, 3, padding=1)

        def forward(self, x, state):
            state = self.conv(torch.cat([x, state], 1))
            return state.relu(), state

    torch.manual_seed(0)
    frames = [(torch.randn(1, 3, 8, 8), torch.randn(1, 3, 8, 8)) for _ in range(4)]
    data = {"quantizer": "int8", "calibration": frames, "quantized_io": True, "feedback": {1: 1}}
    sizes = passing(et_passkit.lower(Cell(), frames[0], "xnnpack", **data), tmp_path)
    assert sizes["USES_HEAP"] and sizes["INPUT1_FED_BY_OUTPUT"] == 1


def test_the_api_carries_a_cache_from_one_method_to_the_next(tmp_path):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(1, 2, 8, 4))
            self.register_buffer("values", torch.zeros(1, 2, 8, 4))

        def forward(self, x, positions):
            self.keys[:, :, positions], self.values[:, :, positions] = x * 2, x + 1
            mask = torch.arange(8) <= positions[:, None]
            return functional.scaled_dot_product_attention(x, self.keys, self.values, mask)

    model, steps = Layer(), {"prefill": torch.arange(3), "decode": torch.tensor([3])}
    examples = {name: (torch.randn(1, 2, len(at), 4), at) for name, at in steps.items()}
    models = dict.fromkeys(steps, model)
    sizes = passing(
        et_passkit.lower(models, examples, "core", enable=["core.cache_as_ports"]), tmp_path
    )
    assert sizes["DECODE_INPUT2_FED_BY_OUTPUT"] == 1
    assert f"NET_STATE_BYTES {2 * model.keys.nbytes} " in (tmp_path / "net_api.h").read_text()


# Nothing here runs a command stream. This stands in for the backend, to see what that is given.
NO_NPU = """
#include <cstdio>
#include <executorch/runtime/backend/interface.h>
using namespace executorch::runtime;
extern "C" unsigned char *ethosu_fast_scratch;
extern "C" size_t ethosu_fast_scratch_size;
struct NoNpu : BackendInterface {
  bool is_available() const override { return true; }
  Result<DelegateHandle *> init(
      BackendInitContext &, FreeableBuffer *stream, ArrayRef<CompileSpec>) const override {
    size_t off = (uintptr_t(stream->data()) | uintptr_t(ethosu_fast_scratch)) % 16;
    printf("misaligned by %zu, cache of %zu\\n", off, ethosu_fast_scratch_size);
    return stream;
  }
  Error execute(BackendExecutionContext &, DelegateHandle *, Span<EValue *>) const override {
    return Error::NotSupported;
  }
} backend;
Error registered = register_backend({"EthosUBackend", &backend});
"""


def test_an_ethos_u_folder_compiles_and_loads_with_its_cache(tmp_path):
    model, inputs = (
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 8, 3)),
        (torch.randn(1, 3, 32, 32),),
    )
    data = {"quantizer": "int8", "calibration": [inputs], "quantized_io": True}
    shared = et_passkit.lower(
        model, inputs, U85, target_options={"memory_mode": "Shared_Sram"}, **data
    )
    shared.to_executorch()
    assert "FAST_SCRATCH_BYTES 0\n" in shared.report.to_header()
    board = {"memory_mode": "Dedicated_Sram_384KB"}
    edge = et_passkit.lower(model, inputs, U85, target_options=board, **data)
    et_passkit.write_firmware(edge, tmp_path, "net")
    assert 'NET_MEMORY_MODE "Dedicated_Sram_384KB"' in (tmp_path / "net_sizes.h").read_text()
    with (tmp_path / "net_api.cpp").open("a") as source:
        source.write(NO_NPU)
    replaced(tmp_path / "net_test.c", "#ifdef LOAD_ONLY", "#if 1")
    cache, (_, said) = edge.report.firmware.macros["FAST_SCRATCH_BYTES"], outcome(tmp_path)
    assert cache / 1024 == pytest.approx(edge.report.cost.sram_kib, abs=0.1)
    assert f"misaligned by 0, cache of {cache}" in said and "It was not run" in said


def test_the_command_writes_the_folder_and_a_bundle_with_the_written_input(tmp_path):
    from executorch.devtools.bundled_program.serialize import (
        deserialize_from_flatbuffer_to_bundled_program,
    )
    from typer.testing import CliRunner

    from et_passkit.cli import app

    case = Case("", lambda m, x: x.add_(1) * 2, (4,))
    torch.export.save(torch.export.export(*case.build()), model := tmp_path / "model.pt2")
    files = {"-o": "Key Word.pte", "--firmware": "out", "--bundle": "model.bpte"}
    flags = [word for flag, name in files.items() for word in (flag, str(tmp_path / name))]
    result = CliRunner().invoke(app, ["lower", str(model), "-t", "core", *flags])
    assert not result.exit_code, result.exception
    assert "key_word_run(" in (tmp_path / "out/key_word_api.h").read_text()
    assert "PASSED" in outcome(tmp_path / "out")[1]
    bundle = deserialize_from_flatbuffer_to_bundled_program((tmp_path / "model.bpte").read_bytes())
    assert len(bundle.method_test_suites[0].test_cases[0].expected_outputs) == 2


def test_a_file_of_the_users_is_never_replaced(tmp_path):
    edge = et_passkit.lower(nn.ReLU(), (torch.ones(2),), "core")
    (tmp_path / "notes.txt").write_text("Mine")
    et_passkit.write_firmware(edge, tmp_path)
    et_passkit.write_firmware(edge, tmp_path)
    (tmp_path / "model_api.h").write_text("Mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(PasskitError, match=r"model_api\.h is not et-passkit's"):
        et_passkit.write_firmware(edge, tmp_path)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert before[tmp_path / "notes.txt"] == b"Mine"


@pytest.mark.parametrize("target", ["xnnpack", [U85, "xnnpack"]], ids=str)
def test_no_sram_limit_is_met_by_leaving_out_xnnpacks_heap(target):
    model, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), (torch.randn(1, 4),)
    plan = et_passkit.plan(target, target_options={"sram_kib": 256})
    data = {"quantizer": "int8", "calibration": [inputs], "overrides": {"1": "float"}}
    with pytest.raises(PasskitError, match="takes memory from the heap"):
        et_passkit.lower(model, inputs, plan, **data)
