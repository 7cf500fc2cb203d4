import json

import pytest
import torch
from executorch import exir
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch import nn

import et_passkit
from et_passkit.testing import Case, assert_conforms, trained
from support import ROOT, export, install_into

pytestmark = pytest.mark.end_to_end


def forward(m, x):
    y = m.norm(m.stem(x)).relu()
    y = torch.cat([nn.functional.relu6(m.branch(y)), y + y], 1)
    return y.flatten(2).transpose(1, 2)


PARTS = {
    "stem": lambda: nn.Conv2d(3, 4, 3, stride=2, padding=1),
    "norm": lambda: trained(nn.BatchNorm2d(4)),
    "branch": lambda: nn.Conv2d(4, 4, 3, padding=1, bias=False),
}
MODEL = Case("tokens", forward, parts=PARTS)


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    install_into(site := tmp_path_factory.mktemp("site"), ROOT / "examples/backend")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield


@pytest.mark.parametrize(
    "lower",
    [
        lambda partitioner: et_passkit.lower(*MODEL.build(), partitioner),
        lambda partitioner: exir.to_edge_transform_and_lower(
            export(MODEL), partitioner=[partitioner]
        ),
    ],
    ids=["ours", "stock"],
)
def test_what_the_backend_serialises_agrees_with_eager(lower):
    from et_passkit_example.partitioner import ExamplePartitioner
    from et_passkit_example.simulator import simulate

    (delegate,) = get_lowered_backend_modules(
        lower(ExamplePartitioner()).exported_program().graph_module
    )
    steps = [step["op"] for step in json.loads(delegate.processed_bytes)["steps"]]
    assert (steps.count("conv"), steps.count("clamp"), steps.count("transpose")) == (2, 0, 1)
    model, (x,) = MODEL.build()
    (actual,) = simulate(delegate.processed_bytes, x.numpy())
    torch.testing.assert_close(torch.from_numpy(actual), model(x), rtol=1e-4, atol=1e-4)


def test_the_example_conforms():
    assert_conforms("example", graphs=4)


def test_the_simulator_reaches_the_device_through_the_toolchain():
    model, (x,) = Case("", lambda m, x: forward(m, x).sin().relu(), parts=PARTS).build()
    edge, cost = et_passkit.measure(model, (x,), "example")
    run = et_passkit.simulator(edge)
    assert (cost.delegates, cost.cpu_operators) == (2, 1) and cost.sqnr_db > 100
    assert run.ran_on == "the example's NumPy simulator and the ExecuTorch runtime"
    torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)
