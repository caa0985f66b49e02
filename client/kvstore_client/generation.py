"""Generation that restores first, and saves as it goes."""

import dataclasses
import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx_lm
import numpy as np
import xxhash
from mlx_lm.generate import GenerationResponse, generation_stream, wired_limit
from mlx_lm.models import cache as lm

from kvstore.errors import InvalidInput
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.arrays import as_matrix, raw_views
from kvstore_client.checkpoints import (
    Stop,
    Stops,
    cuts_anywhere,
    interval_stops,
    opener_start,
    plan_stops,
)
from kvstore_client.layers import leaves, rewound
from kvstore_client.results import Reason, Saved
from kvstore_client.settings import Settings
from kvstore_client.tokens import Tokens, as_tokens, negative_id, with_images

if TYPE_CHECKING:
    from kvstore_client.store import ModelStore

log = logging.getLogger("kvstore_client")

DEFAULT_STEP = 2048
SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings))

Save = Callable[[Tokens, list[Any], Any], None]
"""Takes over a cache, with its tokens and its role."""


@dataclasses.dataclass
class Response(GenerationResponse):  # type: ignore[misc]
    """`prompt_tokens` and `prompt_tps` cover the whole prompt, restored tokens included."""

    cached_tokens: int = 0
    tier: str | None = None
    reason: Reason | None = None


class _Halves(list[Any]):
    """A cache for speculative decoding. mlx-lm slices it in two and replaces layers in the slices."""

    def __init__(self, main: list[Any], draft: list[Any]) -> None:
        super().__init__(main + draft)
        self._halves = main, draft

    def __getitem__(self, index: Any) -> Any:
        return self._halves[index.start is not None] if isinstance(index, slice) else super().__getitem__(index)


class Turn:
    """One prompt on its way through a model, from a cache that holds its first `position` tokens."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        prompt: Tokens,
        ids: Tokens,
        cache: list[Any],
        position: int,
        save: Save,
    ) -> None:
        """`ids` are the prompt as the store knows it, with images as negative ids."""
        self._model, self._settings, self._prompt, self._ids, self._save_cache = (
            model,
            settings,
            prompt,
            ids,
            save,
        )
        self.position = self._start = self._saved = position
        self.stops: Stops = {}
        self.cache, self._draft_cache = cache, list[Any]()
        if settings.draft_model is not None:
            count = len(lm.make_prompt_cache(model))
            self.cache, self._draft_cache = cache[:count], cache[count:]

    @property
    def layers(self) -> list[Any]:
        return self.cache + self._draft_cache

    def save(self, ids: Tokens, cache: list[Any], stops: list[Stop]) -> None:
        """`cache` holds all of `ids`."""
        quantized = any(isinstance(layer, lm.QuantizedKVCache) for layer in cache)
        for role, length in stops:
            try:
                if not (quantized and length < self._settings.start <= len(ids)):  # It was float back there.
                    self._save_cache(ids[:length], rewound(cache, len(ids) - length), role)
            except InvalidInput as error:  # A cache that cannot be stored still generates.
                log.warning("this cache cannot be saved: %s", error)
            self._saved = length

    def prefill(self, step: int, stream: Any, embeddings: mx.array | None = None) -> Iterator[int]:
        """Computes up to the last token but one. Whenever it yields its position, the cache is whole."""
        last = len(self._prompt) - 1
        while self.position < last:
            end = min(self.position + step, last, *(at for at in self.stops if at > self.position))
            inputs, extra = mx.array(self._prompt[None, self.position : end].astype(np.int32)), {}
            with mx.stream(stream):
                if embeddings is not None:
                    extra["input_embeddings"] = embeddings[None, self.position - self._start : end - self._start]
                for model, cache in (
                    (self._model, self.cache),
                    (self._settings.draft_model, self._draft_cache),
                ):
                    if cache:
                        model(inputs, cache=cache, **extra)
                        self._settings.quantize(cache)
                        mx.eval([layer.state for layer in cache])
            self.position = end
            self.save(self._ids[:end], self.layers, self.stops.get(end, []))
            mx.clear_cache()
            yield end

    def generate(self, tokenizer: Any, max_tokens: int, options: dict[str, Any]) -> Generator[Any, None, None]:
        """`options` are mlx-lm's, without the cache and its settings. `input_embeddings` begin at `position`."""
        options, total = dict(options), len(self._prompt)
        report = options.pop("prompt_progress_callback", None) or (lambda done, total: None)
        embeddings, stream = options.pop("input_embeddings", None), options.get("stream", generation_stream)
        if embeddings is not None and self._draft_cache:
            raise InvalidInput("speculative decoding does not take input_embeddings")
        report(self.position, total)
        with wired_limit(self._model, [stream]):
            for position in self.prefill(options.get("prefill_step_size", DEFAULT_STEP), stream, embeddings):
                try:
                    report(position, total)
                except BaseException:  # The caller cancels. Let the next attempt start here.
                    if position > self._saved:
                        self.save(self._ids[:position], self.layers, [Stop(pb.Checkpoint.TURN, position)])
                    raise
        if embeddings is not None:
            options["input_embeddings"] = embeddings[-1:]
        yield from self._decode(tokenizer, max_tokens, self._decode_options(options), lambda: report(total, total))

    def _decode_options(self, options: dict[str, Any]) -> dict[str, Any]:
        settings, cache = self._settings, self.layers
        # mlx-lm takes back rejected drafts by trimming. A ring that has wrapped would silently keep them.
        if self._draft_cache and cuts_anywhere(cache):
            options |= {
                "draft_model": settings.draft_model,
                "prompt_cache": _Halves(self.cache, self._draft_cache),
            }
        else:
            if self._draft_cache:
                log.info("generating without the draft model: these caches cannot take back a rejected draft")
            options["prompt_cache"] = self.cache
            if processors := options.get("logits_processors"):
                seen = mx.array(self._prompt[:-1].astype(np.int32))  # As on a cold run, they see the whole prompt.
                options["logits_processors"] = [
                    lambda tokens, logits, process=process: process(mx.concatenate([seen, tokens]), logits)
                    for process in processors
                ]
        if not any(isinstance(layer, lm.RotatingKVCache) for layer in cache):
            options |= {
                "kv_bits": settings.kv_bits,
                "kv_group_size": settings.kv_group_size,
                "quantized_kv_start": settings.start,
            }
        return options

    def _decode(
        self, tokenizer: Any, max_tokens: int, options: dict[str, Any], on_first: Callable[[], object]
    ) -> Generator[Any, None, None]:
        reply: list[int] = []
        last_token = mx.array(self._prompt[-1:].astype(np.int32))
        final = None
        try:
            with closing(mlx_lm.stream_generate(self._model, tokenizer, last_token, max_tokens, **options)) as steps:
                for response in steps:
                    if not reply:
                        on_first()
                    reply.append(response.token)
                    if "kv_bits" not in options:
                        self._settings.quantize(self.cache)
                    if response.finish_reason:
                        final = response
                        break
                    yield response
        except GeneratorExit:
            self._save_reply(reply, "draft_model" in options)
            raise
        self._save_reply(reply, "draft_model" in options)
        yield final

    def _save_reply(self, reply: list[int], speculative: bool) -> None:
        """mlx-lm feeds each token before it yields it. After a draft, either cache may be behind or ahead."""
        ids = np.concatenate([self._ids, np.array(reply, self._ids.dtype)])
        if speculative:
            layers = list(leaves(self.layers))
            ids = ids[: min(layer.offset for layer in layers)]
            for layer in layers:
                layer.trim(layer.offset - len(ids))
        if speculative or not self._draft_cache:
            self.save(ids, self.layers, [Stop(pb.Checkpoint.REPLY, len(ids))])


def encode(tokenizer: Any, prompt: Any) -> Tokens:
    """As mlx-lm does: text gets special tokens unless it begins with them."""
    if isinstance(prompt, str) and tokenizer is not None:
        has_bos = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_bos)
    return as_tokens(prompt)


def warm(store: "ModelStore", ids: Tokens, report: Callable[[int, int], None]) -> tuple[int, Saved]:
    """Computes and stores all of a prompt. Returns how many of its tokens were there already."""
    hit, model = store.get(ids, allow_full=True), store.identity.model
    cache = hit.cache or store.settings.new_cache(model)

    padded = np.append(ids, 0)  # A turn leaves its last token for decoding.
    turn = Turn(model, store.settings, padded, padded, cache, hit.length, store.put_behind)
    turn.stops = interval_stops(hit.length, len(ids), DEFAULT_STEP)
    report(hit.length, len(ids))
    for position in turn.prefill(DEFAULT_STEP, generation_stream):
        report(position, len(ids))
    store.client.saver.drain()
    return hit.length, store.put(ids, turn.layers)


def _store_ids(prompt: Tokens, images: Any, embeddings: mx.array | None) -> Tokens:
    if images:
        return as_tokens(with_images(prompt, images))
    if embeddings is None or (prompt < 0).any():
        return prompt
    # Nothing says which rows are not text, so each row stands for itself.
    rows = as_matrix(raw_views([embeddings])[0], len(prompt))
    return as_tokens([negative_id(xxhash.xxh3_64_digest(row.data)) for row in rows])


def stream_generate(
    store: "ModelStore", tokenizer: Any, prompt: Any, max_tokens: int, options: dict[str, Any]
) -> Generator[Response, None, None]:
    started = time.perf_counter()
    model = options.pop("model", store.identity.model)
    if model is None or not (store.identity.model is None or model is store.identity.model):
        raise InvalidInput("stream_generate runs the model of for_model; with for_id, pass it as model=")
    store = store.with_settings(**{name: options.pop(name) for name in SETTING_NAMES if name in options})
    tokens, embeddings = encode(tokenizer, prompt), options.get("input_embeddings")
    if embeddings is not None and not len(tokens):
        tokens = np.zeros(len(embeddings), tokens.dtype)
    if not len(tokens) or not max_tokens:
        raise InvalidInput("the prompt is empty" if max_tokens else "max_tokens must not be 0; -1 means no limit")
    if embeddings is not None and len(embeddings) != len(tokens):
        raise InvalidInput(f"there are {len(embeddings)} input_embeddings for {len(tokens)} tokens")
    ids = _store_ids(tokens, options.pop("images", None), embeddings)
    own_cache = options.pop("prompt_cache", None)
    if own_cache and not all(layer.empty() for layer in own_cache):
        raise InvalidInput("give the whole prompt, and no prompt_cache or an empty one: the store fills it")

    hit = store.get(ids)
    cache = own_cache if own_cache is not None else []
    cache[:] = hit.cache or own_cache or store.settings.new_cache(model)
    if embeddings is not None:
        options["input_embeddings"] = embeddings[hit.length :]

    turn = Turn(model, store.settings, np.maximum(tokens, 0), ids, cache, hit.length, store.put_behind)
    opener, step = opener_start(tokenizer, tokens), options.get("prefill_step_size", DEFAULT_STEP)
    turn.stops = plan_stops(ids, cache, hit.length, hit.matched, opener, step)
    facts: dict[str, Any] = {"cached_tokens": hit.length, "tier": hit.tier, "reason": hit.reason}
    del hit  # It would keep the restored buffers alive beside those that replace them.
    try:
        with closing(turn.generate(tokenizer, max_tokens, options)) as responses:
            for response in responses:
                facts.setdefault("prompt_tps", len(tokens) / (time.perf_counter() - started))
                yield Response(**vars(response) | facts | {"prompt_tokens": len(tokens)})
    finally:
        cache[:] = turn.layers
        store.client.saver.drain()
