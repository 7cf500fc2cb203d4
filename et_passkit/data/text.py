"""The reader ``text``: lines of text as batches of tokens."""

from __future__ import annotations

import unicodedata
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.data.calls import Call, spread
from et_passkit.data.labels import ClassFolders
from et_passkit.data.samples import Samples, of_kind
from et_passkit.data.tokens import as_stream, is_decoder
from et_passkit.engine import Program
from et_passkit.engine.internals import pytree
from et_passkit.toolchain.parts import Reader

_MOST_LINES = 10_000
_BY_NAME = {
    "mask": "attention_mask",
    "type": "token_type_ids",
    "segment": "token_type_ids",
    "pos": "position_ids",
}
_BY_PLACE = ("input_ids", "attention_mask", "token_type_ids")


class TextReader(Reader):
    """Each line of UTF-8 that is not blank is one sample, padded or cut to the example's length.

    Of more than 10,000, that many are taken at even steps. An input with ``mask``, ``type``,
    ``segment`` or ``pos`` in its name gets the attention mask, the token types or the positions.
    The others get the ids, the mask and the types, in that order.

    For a decoder with a cache, the lines are one running text, and the labels are the tokens that
    follow. It is cut into pieces of at most 256 tokens, each from position 0. A piece begins with a
    prompt of 8 tokens and a step. Calibration takes the rest at once, and validation one token at a
    time.

    Options:
        tokenizer: A name on Hugging Face, or a folder.
        tokens: How many a decoder gets, in pieces at even steps through the text. The default is
            2,048, or 256 where they go one at a time.
        classes: A text file with the classes in the model's order, one on each line.
    """

    suffixes = (".txt",)
    options = MappingProxyType({"tokenizer": None, "classes": None, "tokens": 0})
    is_last_resort = True  # Notes and lists of classes lie beside data of every kind.

    def read(self, path: Path, program: ExportedProgram, **options: Any) -> Samples:
        examples, tree = pytree.tree_flatten(Call(*program.example_inputs))
        listing = options["classes"] and Path(options["classes"]).resolve()
        files = [file for file in of_kind(path, self.suffixes) if file.resolve() != listing]
        if not (found := [(file, line) for file in files for line in _lines(file)]):
            raise PasskitError("it holds no line of text. Give a .txt with a sample on each line.")
        if is_decoder(Program(program)):
            text, tokenizer = "\n".join(line for _, line in found), options["tokenizer"]
            wanted = options["tokens"], self.purpose
            batches = as_stream(text, tokenizer_named(tokenizer), program, *wanted)
            batches.summary += f" of {tokenizer} in {path}."
            return batches
        roles = _roles([node.name for node in Program(program).user_inputs()], examples)
        size, length = torch.atleast_2d(examples[min(roles)]).shape
        sources, lines = zip(*spread(found, min(len(found), _MOST_LINES)), strict=True)
        tokens = _tokenized(list(lines), options["tokenizer"], length)

        def batch_of(rows: Tensor) -> Call:
            inputs = (
                tokens[roles[k]][rows].reshape(x.shape).to(x.dtype) if k in roles else x
                for k, x in enumerate(examples)
            )
            return pytree.tree_unflatten(list(inputs), tree)

        amount = f"{len(lines):,}" + f" of {len(found):,}" * (len(lines) < len(found))
        summary = f"{amount} lines in {path}, as {length} tokens of {options['tokenizer']}."
        classes = ClassFolders.of(sources, path, options["classes"])
        return Samples.gathered(sources, size, batch_of, classes, summary)


def _roles(names: list[str], examples: list[Any]) -> dict[int, str]:
    """What the tokenizer gives to each tensor: by the input's name, or else in the usual order."""
    tensors = {k: x for k, x in enumerate(examples) if isinstance(x, Tensor)}
    named = {
        k: role for k in tensors for word, role in _BY_NAME.items() if word in names[k].lower()
    }
    free = [role for role in _BY_PLACE if role not in named.values()]
    roles = named | dict(zip((k for k in tensors if k not in named), free, strict=False))
    ids = [tensors[k] for k, role in roles.items() if role == "input_ids"]
    is_fit = ids and not ids[0].is_floating_point() and ids[0].dim() in (1, 2)
    if not is_fit or len(roles) < len(tensors) or len({x.shape for x in tensors.values()}) > 1:
        taken = ", ".join(f"{names[k]}: {x.dtype}{list(x.shape)}" for k, x in tensors.items())
        raise PasskitError(
            f"the model takes {taken}. Text suits token ids with a mask, token types and "
            "positions of the same shape. Give arrays."
        )
    return roles


def _lines(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeError as error:
        raise PasskitError(f"{file} is not UTF-8 ({error}). Save it as that.") from error
    return list(filter(None, map(str.strip, unicodedata.normalize("NFC", text).split("\n"))))


def transformers_package() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise PasskitError(
            "This needs the package transformers. Install it, or et-passkit's extra 'text'."
        ) from error
    return transformers


def tokenizer_named(name: Any) -> Any:
    if not name:
        raise PasskitError(
            "text needs the model's tokenizer. Give its name on Hugging Face, or its folder, in "
            "the reader option tokenizer."
        )
    automatic = transformers_package().AutoTokenizer
    try:
        return automatic.from_pretrained(str(name).strip(), trust_remote_code=False)
    except Exception as error:
        raise PasskitError(
            f"the tokenizer {name} cannot be loaded ({one_line(error)}). Check its name or path."
        ) from error


def _tokenized(lines: list[str], name: Any, length: int) -> dict[str, Tensor]:
    tokenizer = tokenizer_named(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    wanted = {"return_attention_mask": True, "return_token_type_ids": True, "return_tensors": "pt"}
    tokens = tokenizer(lines, padding="max_length", truncation=True, max_length=length, **wanted)
    return {**tokens, "position_ids": torch.arange(length).expand(len(lines), -1)}
