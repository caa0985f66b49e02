"""Turns tokens into text, and finds marks in that text as it arrives."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_MOST_PENDING_TOKENS = 32
"""A model that writes nothing but broken characters must not make each token dearer than the last."""


def plain_decoder(tokenizer: Any) -> Callable[[list[int]], str]:
    """Returns the quickest function that decodes tokens exactly, with the special ones."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and tokenizer.decode.__module__.startswith("transformers."):
        return functools.partial(backend.decode, skip_special_tokens=False)
    return functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)


class Detokenizer:
    """Gives each token's text in constant time. mlx-lm's copy all the text so far, and drop a leading space."""

    def __init__(self, tokenizer: Any, context: Sequence[int] = ()) -> None:
        self._decode = plain_decoder(tokenizer)
        # A token's text can depend on the one before, as SentencePiece's leading space does.
        self._context = list(context)
        self._context_chars = len(self._decode(self._context))
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Returns the new text, which is empty while a character is incomplete."""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)[self._context_chars :]
        if text.endswith("\ufffd") and len(self._pending) < _MOST_PENDING_TOKENS:
            return ""
        self._context, self._pending = self._pending, []
        self._context_chars = len(self._decode(self._context))
        return text

    def flush(self) -> str:
        """Returns the text that was held back."""
        return self._decode(self._context + self._pending)[self._context_chars :] if self._pending else ""


class Marks:
    """Finds the first of some strings in a text that may end in the middle of one."""

    def __init__(self, marks: Iterable[str]) -> None:
        self._marks = sorted(filter(None, marks), key=len, reverse=True)
        initials = "".join(re.escape(mark[0]) for mark in self._marks)
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")

    def split(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text before the first mark, the mark, and the rest. With no mark, the rest may begin one."""
        if not self._initial.search(text):
            return text, None, ""
        found = [(at, mark) for mark in self._marks if (at := text.find(mark)) >= 0]
        if found:
            at, mark = min(found, key=lambda each: each[0])
            return text[:at], mark, text[at + len(mark) :]
        for initial in self._initial.finditer(text, max(len(text) - len(self._marks[0]) + 1, 0)):
            rest = text[initial.start() :]
            if any(mark.startswith(rest) for mark in self._marks):
                return text[: initial.start()], None, rest
        return text, None, ""
