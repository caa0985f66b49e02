"""The store behind mlx-vlm's `apc_manager=`."""

import functools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import apc
from mlx_vlm.apc_coordinator import APCCoordinator
from mlx_vlm.generate import ar

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.adapters.vlm_batches import (
    StoredBatchGenerator,
    StoredModel,
    StoredPrompt,
    joined_salt,
)
from kvstore_client.caching.checkpoints import Checkpoint, state_of
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import run_blocking
from kvstore_client.caching.planning import CheckpointPlan, Prompt, opener_start, plan_checkpoints
from kvstore_client.caching.save_queue import SaveQueue
from kvstore_client.caching.scope import Scope
from kvstore_client.engines import MLX_VLM, engine_of, new_cache
from kvstore_client.models.mlx_vlm.caches import unknown_classes
from kvstore_client.models.mlx_vlm.media import as_one_piece, digest_of_call, media_spans
from kvstore_client.models.mlx_vlm.prompts import give_each_row_its_features, takes_text_in_chunks
from kvstore_client.runtime.options import ids_of_rows
from kvstore_client.runtime.scheduler import DEFAULT_STEP_SIZE
from kvstore_client.store import ModelStore
from kvstore_client.tensors.layers import cuts_anywhere, evaluate, leaves
from kvstore_client.tensors.room import capacity_for
from kvstore_client.tokens import Image, Tokens, as_tokens, with_images

log = logging.getLogger("kvstore_client")

_REMEMBERED_HASHES = 1024
_PENALTIES = ("repetition", "presence", "frequency")
# With one of these, a prompt's rows depend on more than its tokens and images.
_OPTIONS_THAT_CHANGE_ROWS = ("prompt_cache", "position_ids")
# These quantize keys and values differently, which a store's settings cannot express.
_SEPARATE_KV_OPTIONS = ("kv_key_bits", "kv_value_bits", "kv_key_scheme", "kv_value_scheme")
_stock_hash, _stock_timing = apc.tenant_scoped_hash, apc.video_timing_key
_starting = threading.local()
"""Has the `coordinator` of a call that has not yet shown its options."""
_hashed: OrderedDict[int, tuple[str, int]] = OrderedDict()
"""The tenant and the digest of the media that went into each of the latest `extra_hash`es."""


class StoreAPCManager(apc.APCManager):  # type: ignore[misc]
    """Pass it as `apc_manager=` to mlx-vlm's `generate`, `stream_generate` or `batch_generate`.

    `store` is that of `Client.for_model`, with the cache settings that the calls will use. Without
    `cache_write` they may hit, and store nothing.
    """

    def __init__(self, store: ModelStore, *, cache_write: bool = True) -> None:
        model = store.identity.model
        if engine_of(model) != MLX_VLM or not hasattr(model, "language_model"):
            raise InvalidInput("StoreAPCManager takes the store that for_model gives for a model from mlx_vlm.load")
        if unknown := unknown_classes(model):
            raise InvalidInput(f"this model's {unknown[0]} cannot be stored")
        super().__init__(num_blocks=0)
        self.store, self.cache_write = store, cache_write
        # mlx-vlm makes these objects itself, and asks the manager for none of them.
        apc.APCCoordinator, apc.tenant_scoped_hash, ar.BatchGenerator = _coordinator, _noting_hash, _AnyGenerator
        apc.video_timing_key = _noting_options

    def check_model(self, language_model: Any) -> None:
        if language_model is not self.store.identity.model.language_model:
            raise InvalidInput("this StoreAPCManager was made for another model")


def _noting_hash(tenant: str | None, payload_hash: int = 0) -> int:
    result: int = _stock_hash(tenant, payload_hash)
    if tenant:
        _hashed[result] = str(tenant), payload_hash
        _hashed.move_to_end(result)
        if len(_hashed) > _REMEMBERED_HASHES:
            _hashed.popitem(last=False)
    return result


def _noting_options(options: dict[str, Any]) -> Any:
    """The one function that is given a call's options, between the making of its coordinator and the lookup."""
    if coordinator := vars(_starting).pop("coordinator", None):
        coordinator.take_options(options)
    return _stock_timing(options)


def _with_whole_history(options: dict[str, Any], restored: Sequence[int]) -> None:
    """mlx-vlm would show penalties and other processors only the tokens after the hit."""
    settings = [options.pop("logit_bias", None)]
    for name in _PENALTIES:
        settings += [
            options.pop(f"{name}_penalty", None),
            options.pop(f"{name}_context_size", ar.DEFAULT_REPETITION_CONTEXT_SIZE),
        ]
    earlier = mx.array(list(restored))

    def widened(processor: Any) -> Any:
        return lambda tokens, logits: processor(mx.concatenate([earlier.astype(tokens.dtype), tokens]), logits)

    processors = [*ar.make_logits_processors(*settings), *(options.get("logits_processors") or ())]
    options["logits_processors"] = list(map(widened, processors)) or None


def _coordinator(manager: Any, model: Any) -> Any:
    return (_Coordinator if isinstance(manager, StoreAPCManager) else APCCoordinator)(manager, model)


class _Coordinator(APCCoordinator):  # type: ignore[misc]
    """One call of `stream_generate`. That embeds only text after a hit, so no hit ends before a prompt's last image."""

    def __init__(self, manager: StoreAPCManager, model: Any) -> None:
        manager.check_model(model)
        super().__init__(manager, model)
        self._store, self._cache_write = manager.store, manager.cache_write
        self._scope: Scope | None = None
        """None if the prompt is not to be stored."""
        self._ids = as_tokens([])
        self._planned: CheckpointPlan | None = None
        self._start = self._matched = 0
        self._prefill_began: float | None = None
        self._options: dict[str, Any] = {}
        """The call's own dictionary, which it goes on to generate with."""
        self._restored: Sequence[int] = ()
        _starting.coordinator = self

    def take_options(self, options: dict[str, Any]) -> None:
        settings, self._options = self._store.settings, options
        if (size := options.get("max_kv_size")) != settings.max_kv_size:
            raise InvalidInput(f"this call has max_kv_size={size}, and the store {settings.max_kv_size}")
        usual = {"kv_group_size": ar.DEFAULT_KV_GROUP_SIZE, "kv_quant_scheme": "uniform"}
        usual["quantized_kv_start"] = ar.DEFAULT_QUANTIZED_KV_START
        theirs = [options.get("kv_bits"), *(options.get(name, value) for name, value in usual.items())]
        ours = [settings.kv_bits, settings.kv_group_size, "uniform", settings.start]
        is_quantized = options.get("kv_bits") or settings.kv_bits
        if (is_quantized and theirs != ours) or any(options.get(name) for name in _SEPARATE_KV_OPTIONS):
            raise self._other_quantizing()

    def _other_quantizing(self) -> InvalidInput:
        ours = self._store.settings.text(None) or "no kv_bits"
        return InvalidInput(f"this call quantizes otherwise than the store, which has {ours}")

    @property
    def enabled(self) -> bool:
        return True

    @property
    def is_checkpoint(self) -> bool:
        """mlx-vlm asks before the prefill, for checkpoints; and after the reply, which it commits on a no."""
        return self._planned is None

    def prepare_prefill(self, *_: Any, **__: Any) -> bool:
        return True

    def lookup(self, token_ids: Sequence[int], *, extra_hash: int, **options: Any) -> dict[str, Any] | None:
        if "defer_on_pressure" in options:
            raise InvalidInput("a StoreAPCManager serves generate, stream_generate and batch_generate alone")
        if given := [name for name in _OPTIONS_THAT_CHANGE_ROWS if self._options.get(name) is not None]:
            log.info("this prompt is not stored: the call has its own %s", given[0])
            return None
        started, store, ids = time.perf_counter(), self._store, as_tokens(token_ids)
        tenant, media = _hashed.get(extra_hash, (None, extra_hash))
        spans = media_spans(store.identity.model.config, ids)
        if (media and not spans) or not takes_text_in_chunks(store.identity.model):
            log.info("this prompt is not stored: the model computes it in one piece")
            return None
        if doubt := store.doubt_about_steps(len(ids) - 1):
            log.info("this prompt is not stored: %s", doubt)
            return None
        if tenant:
            self._store = store = store.with_salt(joined_salt(store.salt, tenant))
        self._ids = as_one_piece(ids, spans[-1][1], digest_of_call(media, self._options)) if media else ids
        scope = store.current_scope()
        scope = self._scope = scope.for_request(scope.begun_at, self._cache_write)
        found = run_blocking(scope.restore_prompt(self._ids, lambda length: capacity_for(len(ids)) - length))
        where = found.tier.upper() if found.tier else None
        scope.report(len(ids), found.length, where, time.perf_counter() - started, found.reason, logging.DEBUG)
        self._start, self._matched, self._prefill_began = found.length, found.matched, time.monotonic()
        self._restored = token_ids[: found.length]
        return {"prefix_len": found.length, "warm_cache": found.cache} if found.length else None

    def materialize_single(self, hit: dict[str, Any], *, kv_quant_config: dict[str, Any] | None, **_: Any) -> Any:
        settings = self._store.settings
        ours = {"bits": settings.kv_bits, "group_size": settings.kv_group_size, "scheme": "uniform"}
        if kv_quant_config != (ours if settings.kv_bits else None):
            raise self._other_quantizing()
        _with_whole_history(self._options, self._restored)
        return hit["warm_cache"]

    def checkpoint_lengths(self, token_ids: Sequence[int], *_: Any, **__: Any) -> list[int]:
        self._planned = {}
        if self._scope and self._cache_write:
            prompt = Prompt(self._ids, self._ids, opener_start(None, token_ids))
            steps = ColdRun(DEFAULT_STEP_SIZE, len(self._ids) - 1)
            cuts = cuts_anywhere(new_cache(self._store.identity.model, self._store.settings.max_kv_size))
            self._planned = plan_checkpoints(prompt, steps, self._start, self._matched, cuts, {})
        return sorted(self._planned)

    def _save(self, ids: Tokens, cache: list[Any], role: pb.Checkpoint.Role) -> None:
        """It waits, since the next step would copy every buffer that a save still reads."""
        # Store only a cache that holds exactly these tokens. A draft's last round can leave more in it.
        is_whole = all(getattr(layer, "offset", 0) in (0, len(ids)) for layer in leaves(cache))
        if self._scope and self._cache_write and is_whole and not self._store.doubt_about_steps(len(ids)):
            saves = SaveQueue(self._scope)
            saves.add(Checkpoint(len(ids), role, state_of(cache)))
            saves.save_without_copy(ids, cache, functools.partial(self._store.check, self._scope))
            saves.sender.wait()

    def store_checkpoint(self, token_ids: Sequence[int], prompt_cache: list[Any], **_: Any) -> None:
        assert self._planned and self._scope
        if self._prefill_began is not None:
            evaluate(prompt_cache)
            self._scope.note_prefill(self._start, len(token_ids), time.monotonic() - self._prefill_began)
            self._prefill_began = None
        self._save(self._ids[: len(token_ids)], prompt_cache, self._planned[len(token_ids)].role)

    def commit(self, prompt_cache: list[Any], token_ids: Sequence[int], **_: Any) -> None:
        ids = np.concatenate([self._ids, as_tokens(token_ids[len(self._ids) :])])
        self._save(ids, prompt_cache, pb.Checkpoint.REPLY)


class _AnyGenerator(StoredBatchGenerator):
    """What `batch_generate` runs. It is the stock one, unless it is given a StoreAPCManager."""

    def __init__(self, model: Any, *arguments: Any, apc_manager: Any = None, **options: Any) -> None:
        is_ours = isinstance(apc_manager, StoreAPCManager)
        tenant = options.pop("apc_tenant", None) if is_ours else None
        super().__init__(model, *arguments, apc_manager=None if is_ours else apc_manager, **options)
        if is_ours:
            apc_manager.check_model(model)
            apc_manager.store.current_scope()
            self._usual_batch_size = self.prefill_batch_size
            store = apc_manager.store.with_salt(joined_salt(apc_manager.store.salt, tenant))
            self.attach(StoredModel(store, LiveCaches(max_size=0), apc_manager.cache_write))

    def insert(self, *arguments: Any, **options: Any) -> Any:
        """It is not told which tokens stand for images, so each position goes by its embedding."""
        uids = super().insert(*arguments, **options)
        queued = {uid: (token_ids, inputs) for uid, token_ids, _, inputs, *_ in self._unprocessed_sequences}
        if self.stored and not give_each_row_its_features([queued[uid][1] for uid in uids]):
            log.info("this batch is not stored: its prompts cannot be computed apart")
            self.stored, self.prefill_batch_size = None, self._usual_batch_size
        for uid, (token_ids, inputs) in queued.items():
            embeddings, tokens = inputs.get("inputs_embeds"), as_tokens(token_ids)
            if self.stored and uid in uids and embeddings is not None and embeddings.shape[1] == len(tokens):
                spans = media_spans(self.stored.store.identity.model.config, tokens)
                images = [Image(b"embedded", start, end - start) for start, end in spans]
                ids = as_tokens(with_images(ids_of_rows(embeddings[0]), images))
                self.prompts[uid] = StoredPrompt(
                    Prompt(tokens, ids, opener_start(None, tokens)), self.stored.store.salt
                )
        return uids
