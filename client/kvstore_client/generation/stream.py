"""Generation for one caller: it resumes, computes the rest, and saves as it goes."""

import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash
from mlx_lm.generate import GenerationResponse, generation_stream, wired_limit
from mlx_lm.tokenizer_utils import TokenizerWrapper

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.generation.conversation import Conversation
from kvstore_client.generation.decoding import decode_alone
from kvstore_client.generation.live import LiveCaches
from kvstore_client.generation.resuming import Start, resume
from kvstore_client.generation.sampling import Processor, Sample, Sampler, Token
from kvstore_client.generation.stops import Prompt, opener_start
from kvstore_client.generation.turn import DEFAULT_STEP_SIZE, Runner, Turn
from kvstore_client.results import Reason, Saved
from kvstore_client.scope import Scope
from kvstore_client.tensors.arrays import as_matrix, raw_views
from kvstore_client.tensors.layers import Cache
from kvstore_client.tokens import Image, Tokens, as_tokens, negative_id, with_images

Progress = Callable[[int, int], None]


@dataclass
class Response(GenerationResponse):  # type: ignore[misc]
    """`prompt_tokens` and `prompt_tps` cover the whole prompt, restored tokens included."""

    cached_tokens: int = 0
    tier: str | None = None
    reason: Reason | None = None


@dataclass(frozen=True)
class Options:
    """Those of mlx-lm's `stream_generate` that are not cache settings, and `images`."""

    sampler: Sample | None = None
    logits_processors: Sequence[Processor] | None = None
    prefill_step_size: int = DEFAULT_STEP_SIZE
    num_draft_tokens: int = 2
    prompt_progress_callback: Progress | None = None
    prompt_cache: Cache | None = None
    input_embeddings: mx.array | None = None
    images: Sequence[Image] | None = None
    stream: Any = generation_stream

    def __post_init__(self) -> None:
        if self.prefill_step_size < 1 or self.num_draft_tokens < 0:
            raise InvalidInput("prefill_step_size must be 1 or more, and num_draft_tokens 0 or more")
        if self.prompt_cache and not all(layer.empty() for layer in self.prompt_cache):
            raise InvalidInput("give the whole prompt, and no prompt_cache or an empty one: the store fills it")


def encode(tokenizer: Any, prompt: Any) -> Tokens:
    """As mlx-lm does: text gets special tokens unless it begins with them."""
    if isinstance(prompt, str) and tokenizer is not None:
        has_bos = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_bos)
    return as_tokens(prompt)


def _store_ids(tokens: Tokens, options: Options) -> Tokens:
    if options.images:
        return as_tokens(with_images(tokens, options.images))
    if options.input_embeddings is None or (tokens < 0).any():
        return tokens
    # Nothing says which rows are not text, so each row stands for itself.
    rows = as_matrix(raw_views([options.input_embeddings])[0], len(tokens))
    return as_tokens([negative_id(xxhash.xxh3_64_digest(row.data)) for row in rows])


def _read_prompt(tokenizer: Any, given: Any, options: Options) -> Prompt:
    tokens, embeddings = encode(tokenizer, given), options.input_embeddings
    if embeddings is not None and not len(tokens):
        tokens = np.zeros(len(embeddings), tokens.dtype)
    if not len(tokens):
        raise InvalidInput("the prompt is empty")
    if embeddings is not None and len(embeddings) != len(tokens):
        raise InvalidInput(f"there are {len(embeddings)} input_embeddings for {len(tokens)} tokens")
    embed_from = None if embeddings is None else lambda start: embeddings[start:]
    return Prompt(np.maximum(tokens, 0), _store_ids(tokens, options), opener_start(tokenizer, tokens), 0, embed_from)


class _Run:
    """A turn on the caller's thread. However it ends, `close` keeps what was computed."""

    def __init__(self, turn: Turn, live: LiveCaches, options: Options) -> None:
        self.turn, self._live, self._options = turn, live, options
        self._report = options.prompt_progress_callback or (lambda done, total: None)
        self._is_whole = True
        self._is_closed = False
        self._unread = 0
        self._saved: Future[Saved] | None = None

    @contextmanager
    def _step(self) -> Iterator[None]:
        self._is_whole = False
        with mx.stream(self._options.stream):
            yield
        self._is_whole = True

    def prefill(self) -> None:
        turn = self.turn
        self._report(turn.length, len(turn.prompt.ids))
        while not turn.is_prefilled:
            with self._step():
                turn.prefill_step()
            self._report(turn.length, len(turn.prompt.ids))

    def tokens(self, max_tokens: int) -> Iterator[Token]:
        total, count = len(self.turn.prompt.ids), 0
        while True:
            with self._step():
                tokens = decode_alone(self.turn, max_tokens, self._options.num_draft_tokens)
            self._unread = len(tokens)
            for token in tokens:
                if not count:
                    self._report(total, total)
                count, self._unread = count + 1, self._unread - 1
                yield token

    def close(self, role: pb.Checkpoint.Role | None = None) -> None:
        if self._is_closed:
            return
        self._is_closed, conversation = True, self.turn.conversation
        with mx.stream(self._options.stream):
            self._saved = self.turn.finish(self._unread, role=role) if self._is_whole else self.turn.abandon()
        if self._options.prompt_cache is not None:
            self._options.prompt_cache[:] = conversation.cache  # The caller may change it, so it is not kept live.
        elif conversation.cache and len(conversation.ids) and self._model_is_unchanged(conversation):
            self._live.keep(conversation)

    def _model_is_unchanged(self, conversation: Conversation) -> bool:
        if not conversation.backup.was_refused:
            return True
        try:
            self.turn.runner.check(conversation.cache, len(conversation.ids))
        except InvalidInput:
            return False
        return True

    def await_save(self) -> Saved:
        return self._saved.result() if self._saved else Saved(0, 0, "this cache cannot be saved")


def _begin(runner: Runner, scope: Scope, live: LiveCaches, prompt: Prompt, options: Options) -> tuple[_Run, Start]:
    scope.link.saver.drain(scope.link.saver.patience)
    with mx.stream(options.stream):
        new_cache = functools.partial(runner.settings.new_cache, runner.model)
        conversation, start = resume(live, scope, prompt.ids, lambda: list(options.prompt_cache or new_cache()))
    sampler = Sampler(options.sampler, options.logits_processors)
    return _Run(Turn(runner, prompt, conversation, start.matched, sampler), live, options), start


def stream_generate(
    runner: Runner, scope: Scope, live: LiveCaches, tokenizer: Any, given: Any, max_tokens: int, options: Options
) -> Generator[Response, None, None]:
    started = time.perf_counter()
    if not max_tokens:
        raise InvalidInput("max_tokens must not be 0; -1 means no limit")
    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    prompt, detokenizer = _read_prompt(tokenizer, given, options), tokenizer.detokenizer
    run, start = _begin(runner, scope, live, prompt, options)
    try:
        with wired_limit(runner.model, [options.stream]), closing(run):
            run.prefill()
            for count, token in enumerate(run.tokens(max_tokens), 1):
                if count == 1:
                    first_token_at = time.perf_counter()
                finish_reason = "length" if count == max_tokens else None
                if token.id in tokenizer.eos_token_ids:
                    finish_reason = "stop"
                else:
                    detokenizer.add_token(token.id)
                if finish_reason:
                    detokenizer.finalize()
                response = Response(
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
                    cached_tokens=start.length,
                    tier=start.tier,
                    reason=start.reason,
                )
                if finish_reason:
                    break
                yield response
        yield response
    finally:
        run.await_save()


def prefill(runner: Runner, scope: Scope, live: LiveCaches, ids: Tokens, report: Progress) -> tuple[int, Saved]:
    """Computes and stores all of a prompt. Returns how many of its tokens were there already."""
    scope.link.saver.drain(scope.link.saver.patience)
    # Resuming leaves a last token for the model. This one is never computed.
    conversation, start = resume(live, scope, np.append(ids, 0), lambda: runner.settings.new_cache(runner.model))
    turn = Turn(runner, Prompt(ids, ids, opener=len(ids)), conversation, 0, None)
    turn.stops.pop(len(ids), None)
    run = _Run(turn, live, Options(prompt_progress_callback=report))
    with wired_limit(runner.model, [generation_stream]), closing(run):
        run.prefill()
        run.close(pb.Checkpoint.PUT)
    return start.length, run.await_save()
