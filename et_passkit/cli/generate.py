"""``et-passkit generate``"""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from et_passkit.cli.terminal import silenced
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import canonical

if TYPE_CHECKING:
    from et_passkit.hub.generating import Generator

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # The next token has the rest of its bytes.


@dataclass(frozen=True)
class Command:
    program: Path
    tokenizer: str
    prompt: str | None
    recording: Path | None
    language: str | None
    is_raw: bool
    max_tokens: int | None
    temperature: float
    seed: int

    def run(self) -> None:
        for file in filter(None, (self.program, self.recording)):
            if not file.is_file():
                raise PasskitError(f"{file} is no file. Check the path.")
        if (self.prompt is None) == (self.recording is None):
            raise PasskitError("Give either --prompt, or for whisper --recording.")
        with silenced():
            from et_passkit.data.text import tokenizer_named
            from et_passkit.hub.generating import Generator

            generator, tokenizer = Generator(self.program), tokenizer_named(self.tokenizer)
        if generator.listens != (self.recording is not None):
            wanted = "--recording" if generator.listens else "--prompt"
            raise PasskitError(f"{self.program} takes {wanted}. Give that.")
        if self.recording:
            self._transcribe(self.recording, generator, tokenizer)
        else:
            prompt = self._tokens_of(unicodedata.normalize("NFC", self.prompt or ""), tokenizer)
            _stream(self._generated(generator, prompt), tokenizer)
        print(flush=True)
        print(generator.pace, file=sys.stderr)

    def _generated(self, generator: Generator, prompt: list[int]) -> Iterable[int]:
        return generator.tokens(prompt, self.max_tokens, self.temperature, self.seed)

    def _tokens_of(self, prompt: str, tokenizer: Any) -> list[int]:
        if self.is_raw or not tokenizer.chat_template:
            return tokenizer(prompt)["input_ids"]
        chat = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    def _transcribe(self, recording: Path, generator: Generator, tokenizer: Any) -> None:
        from et_passkit.hub import speech

        language = self.language and canonical(self.language)
        for spectrogram in speech.spectrograms(recording, generator.spectrogram_shape):
            generator.hear(spectrogram)
            prompt = speech.prompt_for(generator, tokenizer, language)
            _stream(self._generated(generator, prompt), tokenizer)


def _stream(tokens: Iterable[int], tokenizer: Any) -> None:
    """Control characters are dropped, since a terminal would obey them."""

    def show(text: str) -> None:
        shown = (c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc")
        print("".join(shown), end="", flush=True)

    seen, text, printed = [], "", 0
    for token in tokens:
        seen.append(token)
        text = tokenizer.decode(seen, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        whole = text.rstrip(_UNFINISHED)
        show(whole[printed:])
        printed = max(printed, len(whole))
    show(text[printed:])
