"""Turns the tokens of one reply into events."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from kvstore_client.caching.planning import Prompt
from kvstore_client.chat.events import Event, Finished, FinishReason, Logprob, Logprobs
from kvstore_client.chat.formats import Section, reply_format
from kvstore_client.chat.request import ChatRequest
from kvstore_client.chat.scanning import Detokenizer, Marks
from kvstore_client.chat.splitting import Splitter
from kvstore_client.models.loaded import ChatModel
from kvstore_client.runtime.sampling import Token

_LEAST_LOGPROB = -9999.0
"""OpenAI's figure for a token that cannot be drawn. JSON has no infinity."""
_CONTEXT_TOKENS = 4


class Reply:
    """Detokenizes a reply, ends it, and sends its reasoning, text and calls. It may be built on any thread."""

    def __init__(
        self,
        request: ChatRequest,
        model: ChatModel,
        prompt: Prompt,
        send: Callable[[Event], None],
        max_tokens: int,
        is_bound_by_context: bool,
    ) -> None:
        form = reply_format(request, model, prompt)
        goes_on = request.prompt is not None or request.continues_last_message
        self._tokenizer, self._send, self._end_tokens = model.tokenizer, send, form.end_tokens
        self._detokenizer = Detokenizer(model.tokenizer, prompt.tokens[-_CONTEXT_TOKENS:].tolist() if goes_on else ())
        self._splitter = Splitter(form, request, send)
        self._stop_words = Marks(request.stop) if any(request.stop) else None
        self._held = ""
        """It may be the beginning of a stop word."""
        self._top_logprobs, self._max_tokens = request.top_logprobs, max_tokens
        self._at_limit = FinishReason.CONTEXT if is_bound_by_context else FinishReason.LENGTH
        self._num_tokens = self._num_reasoning_tokens = 0
        self._texts: dict[int, str] = {}
        self._any_token = min(model.end_tokens, default=0)

    def on_token(self, token: Token) -> bool:
        """Takes the next token. At the last it sends `Finished` and returns True."""
        self._num_tokens += 1
        if self._top_logprobs is not None:  # Reading them waits for the step that is running.
            self._send(Logprobs((self._logprob(token, self._top_logprobs),)))
        is_end = token.id in self._end_tokens
        is_last = is_end or 0 <= self._max_tokens <= self._num_tokens
        text, stop_word = "" if is_end else self._detokenizer.add(token.id), None
        if is_last:
            text += self._detokenizer.flush()
        if self._stop_words:
            text, stop_word, self._held = self._stop_words.split(self._held + text)
            if is_last and stop_word is None:
                text += self._held
        splitter = self._splitter
        was_reasoning = splitter.section is Section.REASONING
        splitter.feed(text)
        if was_reasoning or splitter.section is Section.REASONING:
            self._num_reasoning_tokens += 1
        if not is_last and stop_word is None:
            return False
        self._finish(is_end, stop_word)
        return True

    def _finish(self, is_end: bool, stop_word: str | None) -> None:
        self._splitter.finish(is_cut_short=not is_end)
        if stop_word is not None:
            reason = FinishReason.STOP_WORD
        elif is_end:
            reason = FinishReason.TOOL_CALLS if self._splitter.has_calls else FinishReason.END
        else:
            reason = self._at_limit
        self._send(Finished(reason, self._num_tokens, self._num_reasoning_tokens, stop_word))

    def _text_of(self, token: int) -> str:
        """Decodes a token as it reads in mid-text. At a text's start, some tokenizers drop its space."""
        if token not in self._texts:
            decode = self._tokenizer.decode
            self._texts[token] = decode([self._any_token, token]).removeprefix(decode([self._any_token]))
        return self._texts[token]

    def _logprob(self, token: Token, num_top: int) -> Logprob:
        num_top = min(num_top, token.logprobs.size)
        best: Any = mx.argpartition(-token.logprobs, kth=num_top - 1)[:num_top].tolist() if num_top else []
        ids = [token.id, *best]
        values: Any = token.logprobs[mx.array(ids)].tolist()
        chosen, *top = (
            Logprob(id_, self._text_of(id_), max(_LEAST_LOGPROB, value)) for id_, value in zip(ids, values, strict=True)
        )
        return chosen._replace(top=tuple(sorted(top, key=lambda each: -each.logprob)))
