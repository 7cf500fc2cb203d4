"""Texts as the calls of a decoder with a cache, which takes ``(tokens, positions)``."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call, spread
from et_passkit.data.labels import NO_LABEL, Labels
from et_passkit.data.samples import Samples
from et_passkit.engine import Program, is_static, is_tensor, same_size, shape, value
from et_passkit.engine.internals import pytree
from et_passkit.engine.values import limits_of
from et_passkit.passes.caches import cache_writes

PROMPT = 8
"""The tokens of a text's first call."""

_CALIBRATING_TOKENS, _MOST_CALLS = 2048, 256
_LONGEST_TEXT = 256  # Several short texts teach more than a long one.
_CHARACTERS = 32  # For each token that is wanted. No more of a long file is tokenized.


def is_decoder(program: Program) -> bool:
    """Whether it takes one row of tokens and a vector of positions, and has a cache."""
    inputs = program.user_inputs()
    if len(inputs) != 2 or not all(
        is_tensor(n) and not value(n).is_floating_point() for n in inputs
    ):
        return False
    tokens, positions = map(shape, inputs)
    return (len(tokens), len(positions)) == (2, 1) and bool(cache_writes(program))


def as_stream(
    text: str, tokenizer: Any, exported: ExportedProgram, count: int, purpose: str
) -> Samples:
    """Pieces of the text at even steps, each from position 0. The labels are the next tokens."""
    program = Program(exported)
    examples, tree = pytree.tree_flatten(Call(*exported.example_inputs))
    tokens, positions = map(shape, program.user_inputs())
    context = min(write.slots for write in cache_writes(program))
    least, most = limits_of(tokens[1], program)
    least, most = max(least, 1), min(most or context, context)
    is_stepwise = purpose == "validation" or most == 1
    count = count if count > 0 else _MOST_CALLS * least if is_stepwise else _CALIBRATING_TOKENS
    length = max(min(context, count, _LONGEST_TEXT), least)
    ids = torch.tensor(tokenizer(text[: count * _CHARACTERS], verbose=False)["input_ids"])
    pieces = [piece for piece in ids.split(length) if len(piece) >= max(least, 2)]
    if not pieces:
        raise PasskitError(f"it has {len(ids)} tokens, too few for one call. Give more text.")
    whole = [piece for piece in pieces if len(piece) == length] or pieces
    pieces = spread(whole, max(count // length, 1))
    logits = shape(program.user_outputs()[0])
    only_last = len(logits) == 2 or not same_size(logits[1], tokens[1])
    batches, labels = Samples(), []
    for call, following in played(pieces, most, purpose, least):
        own, places = call.args
        inputs = own, places[:1] if is_static(positions[0]) and positions[0] == 1 else places
        typed = [x.to(example.dtype) for x, example in zip(inputs, examples, strict=True)]
        batches.append(pytree.tree_unflatten(typed, tree))
        labels.append(following[-1:] if only_last else following)
    batches.labels = Labels(labels)
    batches.summary = f"{len(batches):,} calls on {sum(map(len, pieces)):,} tokens"
    return batches


def played(
    texts: Iterable[Tensor], most: int, purpose: str, least: int = 1
) -> Iterator[tuple[Call, Tensor]]:
    """Each call, and the token that follows each of its own. A call takes ``most`` at most.

    A text begins as generation does, with a prompt and a step. Validation goes on by steps, since
    a call may give only its last logits. Calibration takes the rest at once.
    """
    for text in texts:
        following = torch.cat([text[1:], torch.tensor([NO_LABEL])])
        later = itertools.repeat(1 if purpose == "validation" else most)
        start = 0
        for wanted in itertools.chain([min(PROMPT, len(text) - 1), 1], later):
            end = min(start + min(max(wanted, least), most), len(text))
            if end - start < least:
                break
            tokens = text[None, start:end].clone()
            yield Call((tokens, torch.arange(start, end)), {}), following[start:end]
            start = end
