"""Finds the conversations that hold some words. The daemon has only tokens, so the text is made here."""

import functools
import re
import threading
import unicodedata
from collections.abc import Sequence

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES
from kvstore_client.client import Client
from kvstore_client.insight.text import Detokenizer

MAX_SEARCH_CHARS = 200
_LEAST_ID_CHARS = 4
_NOT_IN_AN_OUTLINE = re.compile(r"[^!-~]+")


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def _outline(text: str) -> str:
    """Returns the text's visible ASCII. A token gives the same of that alone as among others."""
    return _NOT_IN_AN_OUTLINE.sub("", text.lower())


class _Outlines(dict[int, str]):
    """Gives each token's outline. Joining these is many times as fast as decoding, and rules most blocks out."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    def __missing__(self, token: int) -> str:
        self[token] = _outline(self._detokenizer.text(token.to_bytes(TOKEN_BYTES, "little", signed=True)))
        return self[token]


class _Search:
    """Remembers its answer for each conversation, so that asking again reads only those that have changed."""

    def __init__(self, model: str, words: str) -> None:
        self._model, self._words = model, words
        # An accent may be a character of its own or part of its letter, so only a stretch without any is looked for.
        self._outline = max(map(_outline, re.split(r"[^ -~]", words)), key=len)
        self._overlap_bytes = min(len(words.encode()) + 1, BLOCK_TOKENS) * TOKEN_BYTES
        self._known: dict[str, tuple[int, bool]] = {}
        """By id: the version that was searched, and whether it has the words."""
        self._lock = threading.Lock()

    def _holds_the_words(self, tokens: bytes, detokenizer: Detokenizer, outlines: _Outlines) -> bool:
        ids = np.frombuffer(tokens, "<i8").tolist()
        may_hold = self._outline in "".join(map(outlines.__getitem__, ids))
        return may_hold and self._words in _normal(detokenizer.text(tokens))

    def run(self, client: Client, detokenizer: Detokenizer) -> list[str]:
        with self._lock:
            request = pb.ReadTokensRequest(name=self._model, known=[version for version, _ in self._known.values()])
            outlines, endings, is_found = _Outlines(detokenizer), [b""], [False]  # By the number of a block.
            for response in client.link.read_tokens(request):
                for block in response.blocks:
                    tokens = endings[block.parent] + block.tokens
                    is_found.append(is_found[block.parent] or self._holds_the_words(tokens, detokenizer, outlines))
                    endings.append(tokens[-self._overlap_bytes :])
                for each in response.conversations:
                    self._known[each.id] = each.version, any(is_found[tip] for tip in each.tips)
            is_id = len(self._words) >= _LEAST_ID_CHARS
            return [id_ for id_, (_, has) in self._known.items() if has or (is_id and id_.startswith(self._words))]


@functools.lru_cache(maxsize=4)
def _search_for(address: str, model: str, words: str, places: Sequence[str]) -> _Search:
    return _Search(model, words)


def ids_holding(client: Client, model: str, text: str, places: Sequence[str], tokenizer: str | None) -> list[str]:
    """Returns the ids of the conversations that have the text anywhere, in any case, or whose id begins with it."""
    words = _normal(text)
    if len(words) > MAX_SEARCH_CHARS:
        raise InvalidInput(f"search for at most {MAX_SEARCH_CHARS} characters")
    search = _search_for(str(client.connection.address), model, words, (*places, tokenizer or ""))
    return search.run(client, Detokenizer(places, tokenizer))
