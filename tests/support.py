"""What several test modules share."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge
from torch import nn

from et_passkit import PassSpec, cli, lower
from et_passkit.engine import Program, Rewrite, op_name
from et_passkit.lowering.lowered import history_of
from et_passkit.testing import Case, trained

ROOT = Path(__file__).parent.parent


def _forward(m, x):
    blocks = nn.functional.pixel_unshuffle(m.norm(m.conv(x)).relu(), 2)
    return blocks.clone().sum((2, 3))


SMALL = Case(
    "small",
    _forward,
    parts={
        "conv": lambda: nn.Conv2d(3, 4, 3, padding=1),
        "norm": lambda: trained(nn.BatchNorm2d(4)),
    },
)


def channels_last_image():
    return torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)


def snapshot_of_input(m, x):
    before = x.clone()
    x.sin_()
    return before


def snapshot_of_buffer(m, x):
    before = m.state.clone()
    m.state.add_(x)
    return before


def export(case):
    return torch.export.export(*case.build(), dynamic_shapes=case.dynamic_shapes)


def edge_of(case):
    return to_edge(export(case))


def operators(program):
    return [op_name(node) for node in Program(program).nodes() if node.op == "call_function"]


def snapshot(program):
    """All that a call must leave as it was."""
    state = program.state_dict if isinstance(program.state_dict, dict) else program.state_dict()
    nodes = getattr(program, "graph", None) and program.graph.nodes
    return (
        [(node.format_node(), sorted(node.meta)) for node in nodes or ()],
        str(getattr(program, "graph_signature", "")),
        {name: tensor.tolist() for name, tensor in state.items()},
    )


def uv(*arguments, cwd=None):
    subprocess.run(
        [sys.executable, "-m", "uv", *map(str, arguments), "--quiet"], check=True, cwd=cwd
    )


def install_into(folder, *packages):
    options = ("--python", sys.executable, "--no-deps", "--no-build-isolation", "--offline")
    uv("pip", "install", *options, "--target", folder, *packages)


def with_path(*folders):
    """The environment of a process that also sees these folders."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


WRONG_PLUGIN = """
import torch
from et_passkit.engine import Rewrite, operand

class ReluToTanh(Rewrite):
    anchors = ("relu",)

    def match(self, node, program):
        return node

    def replace(self, node, edit):
        edit.replace(node, edit.call(torch.ops.aten.tanh.default, operand(node)))

def crash(key):
    def run(module):
        for node in module.graph.nodes:
            if "convolution" in str(node.target) and key in node.meta:
                raise KeyError(node.meta[key])
    return run

@hookimpl
def pre_quant_passes(context):
    return [PassSpec("acme.relu_to_tanh", ReluToTanh)]

@hookimpl
def post_quant_passes(context):
    return [*pre_quant_passes(context), PassSpec("acme.crash", crash, options={"key": "none"})]
"""


def swapping(anchor, build, **fields):
    """A pass that replaces the first ``anchor`` with ``build(node, edit)``."""

    class Swap(Rewrite):
        anchors = (anchor,)
        done = False

        def match(self, node, program):
            return None if self.done else node

        def replace(self, node, edit):
            self.done = True
            edit.replace(node, build(node, edit))

    return PassSpec("acme.swap", Swap, **fields)


class OutlierBlock(nn.Module):
    """A transformer block in which, as in trained ones, one feature of one token is huge."""

    def __init__(self, width=32, outlier=300.0):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width)
        self.register_buffer("planted", torch.zeros(16, width))
        self.planted[0, 3] = outlier

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.mlp(x)
        return self.norm(x + self.planted)


def seeded(make, shape, count=12):
    """A model in eval mode, and batches for it."""
    torch.manual_seed(0)
    return make().eval(), [(torch.randn(shape),) for _ in range(count)]


U55, U85, HTP = "arm:ethos-u55-128", "arm:ethos-u85-256", "qualcomm:sm8650"
needs_qnn = pytest.mark.skipif(
    not os.environ.get("QNN_SDK_ROOT"), reason="no QNN SDK; make test sets one up on x86-64 Linux"
)


def compiled(edge):
    """The ATen program that the backend was given."""
    return history_of(edge).unit.methods["forward"].program


def lower_on_example(model, inputs, target, **options):
    """`lower`, where the example is real data."""
    data = {"calibration": [inputs]} if options.get("quantizer") else {}
    return lower(model, inputs, target, **data | options)


def tiny_decoder(kind="llama", **changes):
    """A decoder of transformers with random weights."""
    import transformers

    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"tie_word_embeddings": True, "initializer_range": 0.1, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(
        kind, **sizes | changes, bos_token_id=1, eos_token_id=2
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def decoder_of_letters(**changes):
    """With `save_tokenizer`'s tokens, it writes only letters."""
    model = tiny_decoder(vocab_size=259, tie_word_embeddings=False, **changes)
    model.lm_head.weight.data[:67] = model.lm_head.weight.data[93:] = 0
    return model


def code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_forked(*arguments, cwd=".", sites=(), succeeds=True):
    """The command, without the ten seconds that a new interpreter takes to import ExecuTorch."""

    def command():
        os.chdir(cwd)
        sys.path[:0], sys.argv[1:] = map(str, sites), map(str, arguments)
        for descriptor, file in enumerate(files, 1):
            os.dup2(file.fileno(), descriptor)
        sys.stdout, sys.stderr = (os.fdopen(descriptor, "w") for descriptor in (1, 2))
        cli.main()

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        files, process = (
            (stdout, stderr),
            multiprocessing.get_context("fork").Process(target=command),
        )
        process.start()
        process.join()
        printed = [file.seek(0) or file.read() for file in files]
    assert (process.exitcode == 0) == succeeds and "Traceback" not in printed[1], printed
    return subprocess.CompletedProcess(arguments, process.exitcode, *printed)


def save_tokenizer(folder, special=(), **settings):
    """A token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *special]
    plain = Tokenizer(models.BPE({text: k for k, text in enumerate(alphabet)}, []))
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = decoders.ByteLevel()
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, **named, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer
