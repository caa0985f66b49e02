"""`stream_generate` and `prefill`: one sequence, on a scheduler that the caller's own thread steps."""

import _thread
import copy
import dataclasses
import gc
import sys
import threading
import time
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.generate import GenerationResponse, wired_limit
from mlx_lm.tokenizer_utils import TokenizerWrapper

from kvstore.wire.errors import InvalidInput
from kvstore_client import tokenizing
from kvstore_client.caching.lifecycle import CacheSpec
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import POLL_SECONDS
from kvstore_client.caching.planning import Prompt
from kvstore_client.caching.resuming import Reuse
from kvstore_client.models.mlx_lm import MlxLmModel
from kvstore_client.results import Reason, Saved
from kvstore_client.runtime.options import Options, check_vocabulary, read_prompt
from kvstore_client.runtime.sampling import Sampler, Token
from kvstore_client.runtime.scheduler import Limits, Scheduler
from kvstore_client.runtime.sequence import DecodeOptions, Sequence, Stage
from kvstore_client.tokens import Tokens


@dataclass
class Response(GenerationResponse):  # type: ignore[misc]
    """Adds what was reused to mlx-lm's response. `prompt_tokens` and `prompt_tps` cover the whole prompt."""

    cached_tokens: int = 0
    tier: str | None = None
    reason: Reason | None = None


_collecting_thread: int | None = None
_wired_limits: set[ExitStack] = set()
"""Those of the running generations, which the garbage collector must not end: that would wait for the device."""


def _note_collection(phase: str, _: Any) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


gc.callbacks.append(_note_collection)


class _Generation:
    """Runs one sequence, and is its listener. However it ends, `close` keeps what it safely can."""

    def __init__(
        self,
        module: Any,
        spec: CacheSpec,
        live: LiveCaches,
        prompt: Prompt,
        options: Options,
        decoding: DecodeOptions | None = None,
        end_tokens: Any = (),
    ) -> None:
        self._options, self._end_tokens, self._num_prompt = options, end_tokens, len(prompt.ids)
        self.tokens: deque[tuple[Token, str | None]] = deque()
        """Those that the caller has yet to get, each with its finish reason."""
        self.reuse: Reuse | None = None
        self._count = 0
        self._error: Exception | None = None
        if empty := copy.deepcopy(options.prompt_cache):
            spec = dataclasses.replace(spec, new_cache=lambda: copy.deepcopy(empty))
        draft = None if spec.settings.draft_model is None else MlxLmModel(spec.settings.draft_model)
        self.seq = Sequence(MlxLmModel(module), spec, prompt, decoding, self, draft, options.prompt_cache)
        self._scheduler = Scheduler(live, Limits(options.prefill_step_size), spec.scope.ranks)
        self._scheduler.add(self.seq)
        self._thread = threading.get_ident()
        self._wired = ExitStack()
        self._wired.enter_context(wired_limit(module, [options.stream]))
        _wired_limits.add(self._wired)

    def on_progress(self, done: int) -> None:
        if self._options.prompt_progress_callback:
            self._options.prompt_progress_callback(min(done, self._num_prompt), self._num_prompt)

    def on_start(self, reuse: Reuse) -> None:
        self.reuse = reuse
        self.on_progress(reuse.length)

    def on_token(self, token: Token) -> bool:
        assert self.seq.options
        self._count += 1
        if self._count == 1:
            self.on_progress(self._num_prompt)
        is_last = self._count == self.seq.options.max_tokens
        finish_reason = "stop" if token.id in self._end_tokens else "length" if is_last else None
        self.tokens.append((token, finish_reason))
        return finish_reason is not None

    def on_end(self, error: Exception | None) -> None:
        self._error = error

    def step(self) -> None:
        """Steps the scheduler, and raises what has ended the sequence, if anything has."""
        self._thread = threading.get_ident()
        with mx.stream(self._options.stream):
            self._scheduler.step()
        if self.seq.stage == Stage.ENDED:
            self._end()
        elif not self._scheduler.can_compute:
            time.sleep(POLL_SECONDS)
        if error := self._error:
            self._error = None
            raise error

    def _end(self) -> None:
        if self._wired not in _wired_limits:
            return
        _wired_limits.discard(self._wired)
        with self._wired, mx.stream(self._options.stream):
            self._scheduler.cancel([self.seq], unread=len(self.tokens))

    def close(self) -> Saved | None:
        """Ends the sequence, waits for its saves, and returns their outcome.

        The collector may close a generator on any thread and between any two lines, even the saver's own. And only
        the thread that computed a cache can tell whether that succeeded. In either case the cache is dropped.
        """
        if sys.is_finalizing():  # No thread can be started any more.
            return None
        if _collecting_thread == threading.get_ident():
            _thread.start_new_thread(self._drop, ())  # Starting a `threading.Thread` takes locks.
            return None
        if self._thread != threading.get_ident():
            self._drop()
        self._end()
        life = self.seq.life
        del self.seq  # It refers back to this, and would keep the model alive until a collection.
        return life.await_saves()

    def _drop(self) -> None:
        if self.seq.stage != Stage.ENDED:
            self.seq.life.abandon(saves_checkpoints=False)
        self._end()


def stream_generate(
    module: Any, spec: CacheSpec, live: LiveCaches, tokenizer: Any, given: Any, max_tokens: int, options: Options
) -> Generator[Response, None, None]:
    """Yields a reply's tokens as mlx-lm does, for a prompt of which as much as possible comes from the store."""
    started = time.perf_counter()
    if not max_tokens:
        raise InvalidInput("max_tokens must not be 0; -1 means no limit")
    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    prompt, detokenizer = read_prompt(tokenizer, given, options, spec.scope.model.salt), tokenizer.detokenizer
    decoding = DecodeOptions(Sampler(options.sampler, options.logits_processors), max_tokens, options.num_draft_tokens)
    spec.scope.link.evictions.listen(tokenizing.forget)
    spec = spec.for_request(spec.scope.begun_at, options.cache_write)
    generation = _Generation(module, spec, live, prompt, options, decoding, tokenizer.eos_token_ids)
    count, finish_reason = 0, None
    try:
        while not finish_reason:
            while not generation.tokens:
                generation.step()
            (token, finish_reason), reuse = generation.tokens.popleft(), generation.reuse
            assert reuse
            count += 1
            if count == 1:
                first_token_at = time.perf_counter()
            if finish_reason != "stop":
                detokenizer.add_token(token.id)
            if finish_reason:
                detokenizer.finalize()
            yield Response(
                text=detokenizer.last_segment,
                token=token.id,
                logprobs=token.logprobs,
                from_draft=token.from_draft,
                prompt_tokens=len(prompt.ids),
                prompt_tps=len(prompt.ids) / (first_token_at - started),
                generation_tokens=count,
                generation_tps=count / max(time.perf_counter() - first_token_at, 1e-9),
                peak_memory=mx.get_peak_memory() / 1e9,
                finish_reason=finish_reason,
                cached_tokens=reuse.length,
                tier=reuse.tier,
                reason=reuse.reason,
            )
    finally:
        generation.close()


def prefill(module: Any, spec: CacheSpec, live: LiveCaches, ids: Tokens, options: Options) -> Saved:
    """Computes and stores all of a prompt."""
    check_vocabulary(module, ids)
    generation = _Generation(module, spec, live, Prompt(ids, ids, opener=len(ids)), options)
    cold = generation.seq.cold
    try:
        while generation.seq.stage != Stage.ENDED:
            generation.step()
    finally:
        saved = generation.close()
    assert saved is not None
    if cold.is_past_threshold and cold.reusable_length < len(ids) and (saved or not cold.reusable_length):
        problem = f"past {cold.threshold:,} tokens, this model's rows are kept in whole steps of {cold.step_size:,}"
        return dataclasses.replace(saved, problem=problem)
    return saved
