"""Logits processors that hold a reply to a schema, to a choice of tools and to a budget for reasoning.

Each is given all the tokens so far, and goes by those alone: drafts and restarts take tokens back.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import llguidance
import llguidance.hf
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvstore.wire.errors import InvalidInput
from kvstore_client.caching.planning import Prompt
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.chat.formats import ReplyFormat, Section, reply_format
from kvstore_client.chat.grammars import WHOLE_CALL_FORMATS, Grammar, callable_tools
from kvstore_client.chat.per_model import per_model
from kvstore_client.chat.request import ChatRequest, ToolChoice
from kvstore_client.chat.scanning import plain_decoder
from kvstore_client.models.loaded import ChatModel
from kvstore_client.runtime.sampling import Processor
from kvstore_client.tokens import Tokens, common_length

_LONGEST_MARK_TOKENS = 32


def _reply(tokens: mx.array, prompt_length: int) -> Tokens:
    """Reads the reply's tokens, which waits for the last to be drawn."""
    return np.asarray(tokens)[prompt_length:].astype(np.int64)


def _among(tokens: Iterable[int], logits: mx.array) -> NDArray[np.bool_]:
    mask = np.zeros(logits.shape[-1], np.bool_)
    mask[[token for token in tokens if token < len(mask)]] = True
    return mask


def _only(allowed: NDArray[np.bool_], logits: mx.array) -> mx.array:
    return mx.where(mx.array(allowed.view(np.uint8)), logits, -mx.inf)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


class _PlainVocabulary:
    """Shows llguidance a tokenizer whose own description it cannot read."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, end_token: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end_token
        self.special_token_ids = list(tokenizer.all_special_ids)
        decode, context = plain_decoder(tokenizer), _encode(tokenizer, "a")
        skipped = len(decode(context))
        self.tokens = [decode([*context, token])[skipped:].encode() for token in range(len(tokenizer))]

    def __call__(self, text: str) -> list[int]:
        return _encode(self._tokenizer, text)


@per_model
def _vocabulary(model: ChatModel, end_tokens: frozenset[int]) -> llguidance.LLTokenizer:
    tokenizer, ends = model.tokenizer, sorted(end_tokens)
    if not ends:
        raise InvalidInput("this model has no end token, so its replies cannot be constrained")
    size = max(model.vocabulary_size, len(tokenizer))
    try:
        return llguidance.hf.from_tokenizer(tokenizer.decode.__self__, size, ends)
    except ValueError:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_PlainVocabulary(tokenizer, ends[0])), eos_token=ends)


def _pieces(tokenizer: Any, vocabulary: llguidance.LLTokenizer, text: str) -> list[str | int]:
    pieces: list[str | int] = []
    for token in filter(vocabulary.is_special_token, _encode(tokenizer, text)):
        before, found, after = text.partition(tokenizer.convert_ids_to_tokens(token))
        if found:
            pieces, text = [*pieces, before, token], after
    return [piece for piece in (*pieces, text) if piece != ""]


class _FollowsGrammar:
    def __init__(self, request: ChatRequest, model: ChatModel, form: ReplyFormat, prompt_length: int) -> None:
        if form.first is Section.HEADER and not form.is_harmony:
            raise InvalidInput("a schema or a choice of tools cannot be enforced in this model's format for replies")
        vocabulary = _vocabulary(model, form.end_tokens)
        lark = Grammar(request, form, functools.partial(_pieces, model.tokenizer, vocabulary)).lark()
        # Its warnings would go to the log, and quote the schema.
        self._matcher = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0)
        if not self._matcher.is_error():
            self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidInput(f"the schema cannot be enforced: {self._error()}")
        self._prompt_length, self._end_tokens = prompt_length, form.end_tokens
        self._consumed: Tokens = np.zeros(0, np.int64)
        is_partial = form.calls and form.calls.name not in WHOLE_CALL_FORMATS and callable_tools(request)
        self._open_call = form.calls.start if form.calls and is_partial else None
        """Starts a call of which the grammar has only the beginning."""
        self._decode = plain_decoder(model.tokenizer)

    def _error(self) -> str:
        return self._matcher.get_error().strip().partition("\n")[0]

    def _is_in_open_call(self) -> bool:
        if self._open_call is None or not self._matcher.is_accepting():
            return False
        return self._open_call in self._decode(self._consumed[-4 * _LONGEST_MARK_TOKENS :].tolist())

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        reply, matcher = _reply(tokens, self._prompt_length), self._matcher
        kept = common_length(reply, self._consumed)
        if kept < len(self._consumed):
            matcher.rollback(len(self._consumed) - kept)
        new = list(itertools.takewhile(lambda token: token not in self._end_tokens, reply[kept:].tolist()))
        self._consumed = reply[: kept + (matcher.try_consume_tokens(new) if new else 0)]
        # After the end, or after a draft that is to be rejected, nothing that is drawn will be used.
        is_free = len(self._consumed) < len(reply) or self._is_in_open_call()
        bits = b"" if is_free else matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(ErrorKind.INVALID, f"the schema cannot be enforced: {self._error()}")
        if is_free:
            return logits
        allowed = np.unpackbits(np.frombuffer(bits, np.uint8), count=logits.shape[-1], bitorder="little")
        return _only(allowed.view(np.bool_), logits)


class _NeverWrites:
    """Forbids the last token of a mark. With a mark of one token, it never waits for the device."""

    def __init__(self, mark: list[int]) -> None:
        *self._beginning, self._last = mark

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        if self._beginning and tokens[-len(self._beginning) :].tolist() != self._beginning:
            return logits
        return _only(~_among([self._last], logits), logits)


class _EndsAfterCall:
    def __init__(self, tokenizer: Any, mark: str, end_tokens: frozenset[int], prompt_length: int) -> None:
        self._decode, self._mark = plain_decoder(tokenizer), mark
        self._end_tokens, self._prompt_length = end_tokens, prompt_length

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        tail = _reply(tokens, max(self._prompt_length, len(tokens) - _LONGEST_MARK_TOKENS))
        has_called = self._decode(tail.tolist()).rstrip().endswith(self._mark)
        return _only(_among(self._end_tokens, logits), logits) if has_called else logits


class _EndsReasoning:
    def __init__(self, tokenizer: Any, form: ReplyFormat, budget: int, prompt_length: int) -> None:
        assert form.reasoning
        start, end = form.reasoning
        self._start = "" if form.first is Section.REASONING else start
        self._ends = [end, form.calls.start] if form.calls and form.calls.start else [end]
        self._closing = _encode(tokenizer, form.gaps.after_reasoning + end)
        self._decode, self._prompt_length = plain_decoder(tokenizer), prompt_length
        self._limit = budget + len(_encode(tokenizer, self._start))
        self._closed: Tokens | None = None
        """A beginning of the reply that is known to leave no reasoning open."""

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        if len(tokens) - self._prompt_length < self._limit:
            return logits
        reply = _reply(tokens, self._prompt_length)
        if self._closed is not None and common_length(reply, self._closed) == len(self._closed):
            return logits
        text = self._decode(reply.tolist())
        if not text.lstrip().startswith(self._start) or any(end in text for end in self._ends):
            self._closed = reply
            return logits
        forced = reply[self._limit :].tolist()
        done = max(n for n in range(len(self._closing)) if not n or forced[-n:] == self._closing[:n])
        token = self._closing[done]
        # In the middle of a character, a grammar forbids it. The next step tries again.
        return mx.where(mx.isinf(logits[..., token : token + 1]), logits, _only(_among([token], logits), logits))


def _choice_processors(request: ChatRequest, model: ChatModel, form: ReplyFormat, length: int) -> list[Processor]:
    calls, tools = form.calls, callable_tools(request)
    is_required = request.tool_choice is ToolChoice.REQUIRED
    if is_required and not tools:
        raise InvalidInput("tool_choice demands a call, and there is no tool to call")
    if is_required and calls is None:
        raise InvalidInput("tool_choice demands a call, and this model has no known format for calls")
    is_restricted = request.allowed_tools is not None and 0 < len(tools) < len(request.tools)
    processors: list[Processor] = []
    if request.response_schema is not None or is_required or (calls and is_restricted):
        processors.append(_FollowsGrammar(request, model, form, length))
        if calls and calls.name in WHOLE_CALL_FORMATS:
            return processors
    elif calls and not tools:
        is_harmony = form.is_harmony  # It has no one mark for a call.
        return [
            _FollowsGrammar(request, model, form, length)
            if is_harmony
            else _NeverWrites(_encode(model.tokenizer, calls.start))
        ]
    if calls and tools and calls.end and not request.parallel_tool_calls and not form.is_harmony:
        processors.append(_EndsAfterCall(model.tokenizer, calls.end, form.end_tokens, length))
    return processors


def make_processors(request: ChatRequest, model: ChatModel, prompt: Prompt) -> list[Processor]:
    """Returns the processors that a request calls for, to run after any others. It may be called on any thread."""
    form, length, budget = reply_format(request, model, prompt), len(prompt.tokens), request.thinking.budget
    processors = _choice_processors(request, model, form, length)
    may_reason = form.reasoning and (form.first is Section.REASONING or form.may_open_reasoning)
    if may_reason and budget is not None and budget >= 0:
        processors.append(_EndsReasoning(model.tokenizer, form, budget, length))
    return processors
