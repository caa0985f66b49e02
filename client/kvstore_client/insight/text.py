"""Tokens as text, with a tokenizer that is on this machine already. It downloads nothing, and runs no model's code."""

import codecs
import functools
import itertools
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kvstore.wire.errors import InvalidInput

_FILE = "tokenizer.json"
_MAX_TOKEN_ID = 2**32 - 1
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_MOST_BYTES_OF_A_PART = 3


def _file_at(place: str) -> Path | None:
    """`place` is the file, its folder, or a repository in Hugging Face's cache."""
    try:
        path = Path(place).expanduser()
        for candidate in (path / _FILE, path):
            if candidate.suffix == ".json" and candidate.is_file():
                return candidate
        from huggingface_hub import try_to_load_from_cache  # It is slow to import.

        cached = try_to_load_from_cache(place, _FILE)
    except (OSError, ValueError, RuntimeError):  # A name need not be a path or a repository.
        return None
    return Path(cached) if isinstance(cached, str) else None


@functools.lru_cache(maxsize=2)
def _load(path: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(path))
    except Exception:  # It raises no narrower class.
        return None


@functools.lru_cache(maxsize=2)
def _marks(tokenizer: Any) -> frozenset[bytes]:
    added = tokenizer.get_added_tokens_decoder().items()
    return frozenset(struct.pack("<q", token) for token, each in added if each.content.strip())


def _whole_characters(tokenizer: Any, ids: list[int]) -> str:
    """Decodes an excerpt, and leaves out a character that its start or its end cuts through."""

    def as_bytes(some: list[int]) -> bytes:
        found = (_BYTE_TOKEN.fullmatch(tokenizer.id_to_token(each) or "") for each in some)
        return b"".join(bytes.fromhex(byte[1]) if byte else b" " for byte in found)

    # SentencePiece spells rare characters in byte tokens, and spoils a whole run of those if one is incomplete.
    first, last = as_bytes(ids[:_MOST_BYTES_OF_A_PART]), as_bytes(ids[-_MOST_BYTES_OF_A_PART:])
    start = len(first) - len(first.lstrip(bytes(range(0x80, 0xC0))))
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(last)
    end = len(ids) - len(decoder.getstate()[0])
    text: str = tokenizer.decode(ids[start:end], skip_special_tokens=False)
    return text.strip("\N{REPLACEMENT CHARACTER}")  # A byte-level tokenizer leaves these for the parts.


class Detokenizer:
    """Turns token ids into text with a local tokenizer; without one, it gives the ids."""

    def __init__(self, places: Iterable[str], chosen: str | None = None) -> None:
        files = filter(None, map(_file_at, [chosen] if chosen else places))
        self._tokenizer = next((loaded for loaded in map(_load, files) if loaded is not None), None)
        if chosen and self._tokenizer is None:
            raise InvalidInput(f"there is no {_FILE} that can be read at {chosen}, nor one downloaded by that name")

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def text(self, tokens: bytes) -> str:
        """Returns the text of tokens packed as little-endian int64, with "[image]" in place of images."""
        ids = (each for (each,) in struct.iter_unpack("<q", tokens))
        pieces = []
        for is_text, group in itertools.groupby(ids, lambda each: 0 <= each <= _MAX_TOKEN_ID):
            if not is_text:
                pieces.append("[image]")
            elif self._tokenizer is None:
                pieces.append("".join(f"{each} " for each in group))
            else:
                pieces.append(_whole_characters(self._tokenizer, list(group)))
        return "".join(pieces)

    def between_marks(self, tokens: bytes) -> list[str]:
        """Returns the stretches of text that lie between a template's marks, such as <|im_end|>."""
        marks = _marks(self._tokenizer) if self._tokenizer else frozenset()
        stretches = itertools.groupby(struct.iter_unpack("8s", tokens), lambda each: each[0] in marks)
        return [self.text(b"".join(each for (each,) in group)) for is_mark, group in stretches if not is_mark]
