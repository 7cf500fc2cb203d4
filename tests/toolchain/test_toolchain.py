"""What a vendor's `Toolchain` may do in its own way."""

import pytest
from torch import nn

import et_passkit
from et_passkit import PasskitError, Toolchain
from et_passkit.engine import Program
from support import compiled, seeded

PLUGIN = """
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from et_passkit import Part, Toolchain

STEPS = []

class Acme(Toolchain):
    folds_weights = {folds}

    def quantizer(self):
        config = stock.get_symmetric_quantization_config(is_per_channel=True)
        return stock.XNNPACKQuantizer().set_global(config)

    def prepare_pt2e(self, module, quantizer):
        STEPS.append("prepare")
        return super().prepare_pt2e(module, quantizer)

    def convert_pt2e(self, observed):
        STEPS.append("convert")
        return super().convert_pt2e(observed)

@hookimpl
def declare_target(context):
    return Target(toolchain=Acme)

@hookimpl
def declare_parts(context):
    return [Part("simulator", "kernels", "et_passkit:PyTorchSimulator")]
"""


@pytest.mark.parametrize("folds", [True, False])
def test_a_vendor_prepares_and_converts_and_may_keep_weights_in_float(install, folds):
    install("acme", PLUGIN.format(folds=folds))
    model, batches = seeded(lambda: nn.Linear(16, 16), (4, 16))
    edge = et_passkit.lower(model, batches[0], "acme", quantizer="int8", calibration=batches)
    from et_passkit_acme import STEPS

    assert STEPS == ["prepare", "convert"]
    program = Program(compiled(edge))
    assert any(program.is_constant(node) for node in program.find({"quantize"})) != folds
    assert edge.report.accuracy.is_simulated and 30 < edge.report.accuracy.sqnr_db < 60


@pytest.mark.parametrize("name", ["run", "estimate", "has_own_kernels"])
def test_a_method_that_became_a_part_is_not_ignored_in_silence(name):
    with pytest.raises(PasskitError, match=f"Old.{name}.*declare_parts.*CHANGELOG"):
        type("Old", (Toolchain,), {name: True})
