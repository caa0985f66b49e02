"""Tokenizes only what a prompt has added to a recent one, with the result of tokenizing all of it.

A fast tokenizer first splits its input at added tokens, such as <|im_start|>, and then treats each piece alone. So the
tokens before such a *mark* do not depend on the text after it, nor the other way round. The rest of a prompt is
tokenized together with its mark, so that it gets no prefix space and loses the whitespace that the mark strips.
"""

import bisect
import json
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvstore.wire.limits import MIB
from kvstore_client.tokens import Tokens, as_tokens, common_chars

MAX_BYTES = 64 * MIB
"""For each tokenizer. A prompt of 120,000 tokens takes 1.5 to 3 MiB."""
_MAX_PROMPTS = 256
_TOKENS_WORTH_KEEPING = 1024
_BYTES_PER_CUT = 128
_ENCODING_METHODS = {"encode", "__call__", "_encode_plus"}


class Owner(NamedTuple):
    """Says among whose prompts to look, and whether this one may be remembered."""

    salt: str | None
    may_write: bool = True


class _Cut(NamedTuple):
    """Locates one mark in a text and among its tokens."""

    char: int
    token: int


@dataclass(frozen=True, eq=False)
class _Tokenized:
    salt: str | None
    text: str
    tokens: Tokens
    """Without those that the tokenizer puts around any text, such as BOS."""
    cuts: list[_Cut]

    @property
    def num_bytes(self) -> int:
        return self.text.__sizeof__() + self.tokens.nbytes + len(self.cuts) * _BYTES_PER_CUT


class _Marks:
    """Holds the added tokens at which a tokenizer's input can be cut."""

    def __init__(self, backend: Any, added: dict[int, Any]) -> None:
        self.num_added = len(added)
        normalizer = json.loads(backend.normalizer.__getstate__()) if backend.normalizer is not None else None
        changes_text = normalizer not in (None, {"type": "Sequence", "normalizers": []})
        # Whether a `single_word` token is one depends on the text on both sides of it.
        has_words = any(each.single_word for each in added.values())
        self.texts: dict[int, str] = {
            token: each.content
            for token, each in added.items()
            if not has_words and not (each.normalized and changes_text) and each.content == each.content.strip()
        }
        self.is_mark = np.zeros(max(self.texts, default=0) + 2, bool)  # The last stands for all higher ids.
        self.is_mark[list(self.texts)] = True
        # Normalized tokens are looked for in what the others leave, so one of each may overlap.
        self.lookahead = sum(
            max((len(each.content) for each in added.values() if each.normalized == kind), default=0)
            for kind in (False, True)
        )
        """How many characters from a mark's start on decide that it is one."""

    def cuts_in(self, text: str, tokens: Tokens, encoding: Any, num_leading: int) -> list[_Cut]:
        cuts = []
        for index in np.flatnonzero(self.is_mark.take(tokens, mode="clip")).tolist():
            # The span includes stripped whitespace. That of an unknown character's <unk> has other text.
            char = text.find(self.texts[int(tokens[index])], *encoding.token_to_chars(num_leading + index))
            if char >= 0:
                cuts.append(_Cut(char, index))
        return cuts


class _RecentPrompts:
    """Remembers what one tokenizer made of its latest prompts. `_lock` guards the list, latest last."""

    def __init__(self, marks: _Marks) -> None:
        self.marks = marks
        self._lock = threading.Lock()
        self._prompts: list[_Tokenized] = []

    def nearest(self, text: str, salt: str | None) -> tuple[_Tokenized | None, int]:
        """Returns the prompt of this salt that spares the most, and how many of its cuts hold for the text."""
        with self._lock:
            candidates = [each for each in reversed(self._prompts) if each.salt == salt]
        best, num_cuts, reach = None, 0, -1
        for each in candidates:
            if each.cuts[-1].char > reach:
                last_char = common_chars(text, each.text) - self.marks.lookahead
                count = bisect.bisect_right(each.cuts, last_char, key=lambda cut: cut.char)
                if count and each.cuts[count - 1].char > reach:
                    best, num_cuts, reach = each, count, each.cuts[count - 1].char
        return best, num_cuts

    def add(self, prompt: _Tokenized, replaces: _Tokenized | None) -> None:
        if not prompt.cuts or prompt.num_bytes > MAX_BYTES:
            return
        with self._lock:
            prompts = [*(each for each in self._prompts if each is not replaces), prompt][-_MAX_PROMPTS:]
            num_bytes = sum(each.num_bytes for each in prompts)
            while num_bytes > MAX_BYTES:
                num_bytes -= prompts.pop(0).num_bytes
            self._prompts = prompts


_recent: "weakref.WeakKeyDictionary[Any, _RecentPrompts]" = weakref.WeakKeyDictionary()
_recent_lock = threading.Lock()


def forget() -> None:
    """Drops every prompt that this process remembers, and those that it is tokenizing."""
    with _recent_lock:
        _recent.clear()


def _fast_tokenizer(tokenizer: Any) -> Any:
    """Returns transformers' own object, unless Python code has a say in how it encodes."""
    from transformers import PreTrainedTokenizerFast  # It is slow to import.

    own = getattr(tokenizer.encode, "__self__", None)  # mlx-lm's wrapper passes the method on.
    if not isinstance(own, PreTrainedTokenizerFast) or own.split_special_tokens:
        return None
    subclasses = [each for each in type(own).__mro__ if each not in PreTrainedTokenizerFast.__mro__]
    return None if any(_ENCODING_METHODS & vars(each).keys() for each in (own, *subclasses)) else own


def can_cut(tokenizer: Any) -> bool:
    """Returns whether this is a kind of tokenizer whose work `encode_text` can reuse."""
    return hasattr(tokenizer, "encode") and _fast_tokenizer(tokenizer) is not None


def _recent_prompts(fast: Any) -> _RecentPrompts:
    added = fast.backend_tokenizer.get_added_tokens_decoder()
    with _recent_lock:
        if fast not in _recent or _recent[fast].marks.num_added != len(added):
            _recent[fast] = _RecentPrompts(_Marks(fast.backend_tokenizer, added))
        return _recent[fast]


class _Piece(NamedTuple):
    """Holds a text's own tokens, apart from those that the tokenizer puts around it."""

    leading: Tokens
    tokens: Tokens
    trailing: Tokens
    cuts: list[_Cut]


def _tokenize(fast: Any, marks: _Marks, text: str, add_special_tokens: bool) -> _Piece:
    made = fast(text, add_special_tokens=add_special_tokens, return_attention_mask=False, return_token_type_ids=False)
    tokens, encoding = as_tokens(made["input_ids"]), made.encodings[0]
    start, end = 0, len(tokens)
    while start < end and encoding.token_to_word(start) is None:
        start += 1
    while start < end and encoding.token_to_word(end - 1) is None:
        end -= 1
    own = tokens[start:end]
    return _Piece(tokens[:start], own, tokens[end:], marks.cuts_in(text, own, encoding, start))


def encode_text(tokenizer: Any, text: str, add_special_tokens: bool, owner: Owner | None) -> Tokens:
    """Returns what `tokenizer.encode` does, on any thread. It starts from the owner's recent prompts."""
    fast = _fast_tokenizer(tokenizer) if owner else None
    if owner is None or fast is None:
        return as_tokens(tokenizer.encode(text, add_special_tokens=add_special_tokens))
    recent = _recent_prompts(fast)
    earlier, num_cuts = recent.nearest(text, owner.salt)
    cut = earlier.cuts[num_cuts - 1] if earlier else _Cut(0, 0)
    rest = _tokenize(fast, recent.marks, text[cut.char :], add_special_tokens)
    tokens, cuts = rest.tokens, rest.cuts
    if earlier:
        tokens = np.concatenate([earlier.tokens[: cut.token], tokens])
        cuts = earlier.cuts[: num_cuts - 1] + [_Cut(cut.char + char, cut.token + token) for char, token in cuts]
    if owner.may_write:
        is_superseded = earlier and len(earlier.tokens) - cut.token < _TOKENS_WORTH_KEEPING
        recent.add(_Tokenized(owner.salt, text, tokens, cuts), earlier if is_superseded else None)
    return as_tokens(np.concatenate([rest.leading, tokens, rest.trailing]))
