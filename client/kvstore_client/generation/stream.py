"""Generation for one caller: it resumes, computes the rest, and saves as it goes."""

import functools
import itertools
import operator
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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
from kvstore.wire.images import ends_inside_image
from kvstore_client.generation.claim import POLL_SECONDS, Claim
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

_MAX_CHECKPOINTS = 256


@dataclass
class Response(GenerationResponse):  # type: ignore[misc]
    """`prompt_tokens` and `prompt_tps` cover the whole prompt, restored tokens included."""

    cached_tokens: int = 0
    tier: str | None = None
    reason: Reason | None = None


@dataclass(frozen=True)
class Options:
    """Those of mlx-lm's `stream_generate` that are not cache settings, and our own last two."""

    sampler: Sample | None = None
    logits_processors: Sequence[Processor] | None = None
    prefill_step_size: int = DEFAULT_STEP_SIZE
    num_draft_tokens: int = 2
    prompt_progress_callback: Progress | None = None
    prompt_cache: Cache | None = None
    input_embeddings: mx.array | None = None
    stream: Any = generation_stream
    images: Sequence[Image] | None = None
    checkpoints: Iterable[int] | None = None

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


def ids_of_rows(embeddings: mx.array) -> Tokens:
    """Where nothing says which rows are not text, each row stands for itself."""
    rows = as_matrix(raw_views([embeddings])[0], len(embeddings))
    return as_tokens([negative_id(xxhash.xxh3_64_digest(row.data)) for row in rows])


def _store_ids(tokens: Tokens, options: Options) -> Tokens:
    if options.images:
        return as_tokens(with_images(tokens, options.images))
    if options.input_embeddings is None or (tokens < 0).any():
        return tokens
    return ids_of_rows(options.input_embeddings)


def _asked_checkpoints(given: Iterable[int] | None, ids: Tokens) -> list[int]:
    try:
        lengths = [*map(operator.index, itertools.islice(() if given is None else given, _MAX_CHECKPOINTS + 1))]
    except TypeError:
        raise InvalidInput("checkpoints must be a list of whole numbers, each a count of tokens") from None
    if len(lengths) > _MAX_CHECKPOINTS:
        raise InvalidInput(f"a prompt takes at most {_MAX_CHECKPOINTS} checkpoints")
    for length in lengths:
        if not 0 < length <= len(ids):
            raise InvalidInput(
                f"a checkpoint at {length} is outside the prompt, whose tokens count from 1 to {len(ids)}"
            )
        if ends_inside_image(ids, length):
            raise InvalidInput(f"a checkpoint at {length} is inside an image")
    return sorted(set(lengths))


def _read_prompt(tokenizer: Any, given: Any, options: Options) -> Prompt:
    tokens, embeddings = encode(tokenizer, given), options.input_embeddings
    if embeddings is not None and not len(tokens):
        tokens = np.zeros(len(embeddings), tokens.dtype)
    if not len(tokens):
        raise InvalidInput("the prompt is empty")
    if embeddings is not None and len(embeddings) != len(tokens):
        raise InvalidInput(f"there are {len(embeddings)} input_embeddings for {len(tokens)} tokens")
    embed_from = None if embeddings is None else lambda start: embeddings[start:]
    ids = _store_ids(tokens, options)
    asked = _asked_checkpoints(options.checkpoints, ids)
    return Prompt(np.maximum(tokens, 0), ids, opener_start(tokenizer, tokens), embed_from=embed_from, asked=asked)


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
        try:
            with mx.stream(self._options.stream):
                self._saved = self.turn.finish(self._unread, role=role) if self._is_whole else self.turn.abandon()
        finally:
            self.turn.claim.close_after(self._saved)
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


def _wait_for_other_workers(claim: Claim, runner: Runner, scope: Scope, total: int, report: Progress | None) -> None:
    reported = None
    while claim.must_wait(lambda: runner.measure_speed(scope)):
        if report and claim.progress != reported:
            report(reported := claim.progress, total)
        time.sleep(POLL_SECONDS)


def _furthest_start(scope: Scope, prompt: Prompt, prefill_end: int) -> int:
    """A checkpoint that was asked for and is not stored for good has to be put, even if a later one is stored."""
    if not prompt.asked:
        return prefill_end
    query = scope.query(prompt.ids, len(prompt.ids))
    query.lasting = True
    match = scope.lookup(query)
    lacking = [length for length in prompt.asked if length not in match and match.reason.kind != "daemon_away"]
    return scope.ranks.least(min([prefill_end, *lacking]))


def _begin(
    runner: Runner, scope: Scope, live: LiveCaches, prompt: Prompt, options: Options, sampler: Sampler | None
) -> tuple[_Run, Start]:
    """Without a sampler, the prefill takes the last token too."""
    scope.link.saver.drain(scope.link.saver.patience)
    prefill_end = len(prompt.ids) - 1 if sampler else len(prompt.ids)
    claim = Claim(scope, prompt.ids[:prefill_end], live.shared_with(scope, prompt.ids))
    try:
        with mx.stream(options.stream):
            _wait_for_other_workers(claim, runner, scope, len(prompt.ids), options.prompt_progress_callback)
            # Resuming leaves a last token for the model. One past the prompt's end is never computed.
            ids = np.append(prompt.ids, 0)[: _furthest_start(scope, prompt, prefill_end) + 1]
            new_cache = functools.partial(runner.settings.new_cache, runner.model)
            conversation, start = resume(
                live, scope, ids, lambda: list(options.prompt_cache or new_cache()), num_asked=len(prompt.ids)
            )
            turn = Turn(runner, prompt, conversation, start.matched if sampler else 0, sampler, claim)
    except BaseException:
        claim.close()
        raise
    return _Run(turn, live, options), start


def stream_generate(
    runner: Runner, scope: Scope, live: LiveCaches, tokenizer: Any, given: Any, max_tokens: int, options: Options
) -> Generator[Response, None, None]:
    started = time.perf_counter()
    if not max_tokens:
        raise InvalidInput("max_tokens must not be 0; -1 means no limit")
    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    prompt, detokenizer = _read_prompt(tokenizer, given, options), tokenizer.detokenizer
    run, start = _begin(runner, scope, live, prompt, options, Sampler(options.sampler, options.logits_processors))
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


def check_vocabulary(model: Any, ids: Tokens) -> None:
    if not len(ids):
        raise InvalidInput("there are no tokens")
    if (ids < 0).any():
        raise InvalidInput("this takes text alone, and these tokens have a negative id")
    size = getattr(getattr(model, "args", None), "vocab_size", None)
    if size and ids.max() >= size:  # MLX does not check indices.
        raise InvalidInput(f"the token {ids.max()} is outside this model's vocabulary of {size}")


def prefill(runner: Runner, scope: Scope, live: LiveCaches, ids: Tokens, options: Options) -> Saved:
    """Computes and stores all of a prompt."""
    check_vocabulary(runner.model, ids)
    run, _ = _begin(runner, scope, live, Prompt(ids, ids, opener=len(ids)), options, None)
    run.turn.stops.pop(len(ids), None)
    with wired_limit(runner.model, [options.stream]), closing(run):
        run.prefill()
        run.close(pb.Checkpoint.PUT)
    return run.await_save()
