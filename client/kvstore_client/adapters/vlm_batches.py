"""mlx-vlm's BatchGenerator on the store.

Prompts are prefilled one at a time and unpadded, each under our life cycle. That goes on through the reply for as
long as it is decoded alone. It ends before the rows join a batch, so nothing that is stored has met padding.
"""

import copy
import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlx_vlm.generate import ar

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.lifecycle import CacheLifecycle, CacheSpec
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import POLL_SECONDS, Task, run_blocking
from kvstore_client.caching.planning import TOKENS_WORTH_A_BRANCH, Prompt
from kvstore_client.caching.scope import Scope
from kvstore_client.caching.settings import Settings
from kvstore_client.models.mlx_vlm.caches import as_batch_of_one, settings_text, single_cache
from kvstore_client.models.mlx_vlm.prompts import PromptInputs, end_outside_images, splittable
from kvstore_client.runtime.scheduler import DEFAULT_STEP_SIZE
from kvstore_client.store import ModelStore
from kvstore_client.tensors import device
from kvstore_client.tensors.layers import Cache
from kvstore_client.tensors.room import room_for
from kvstore_client.tokens import common_length
from kvstore_client.transport.evictions import now

log = logging.getLogger("kvstore_client")


@dataclass
class StoredModel:
    """Holds what all the generators of one loaded model share."""

    store: ModelStore
    live: LiveCaches
    cache_write: bool = True
    running: list[Conversation] = field(default_factory=list)


@dataclass(frozen=True)
class StoredPrompt:
    """Says how the store knows a prompt that is queued."""

    prompt: Prompt
    salt: str | None
    begun_at: int = field(default_factory=now)


@dataclass
class _Row:
    """The prompt that is being prefilled, or the reply that has the generation batch to itself."""

    uid: int
    life: CacheLifecycle
    opening: Task | None
    splits_images: bool
    cold_cache: Cache
    """What mlx-vlm would have computed it on."""
    inputs: PromptInputs | None = None
    length: int = 0
    reply: list[int] = field(default_factory=list)


def joined_salt(outer: str | None, inner: str | None) -> str | None:
    """Joins two salts by a newline. `inner` may not hold one, so a client cannot forge a joined salt."""
    if inner and "\n" in inner:
        raise InvalidInput("a tenant's salt cannot hold a line break")
    return "\n".join(filter(None, (outer, inner))) or None


class StoredBatchGenerator(ar.BatchGenerator):  # type: ignore[misc]
    """Resumes and saves the prompts that it is told of. It is the stock generator for any other, and until `attach`."""

    _prompt_batch: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.stored: StoredModel | None = None
        self.prompts: dict[int, StoredPrompt] = {}
        """By uid, for those that are queued."""
        self._prefilling: _Row | None = None
        self._alone: _Row | None = None
        super().__init__(*arguments, **options)

    def attach(self, stored: StoredModel) -> None:
        """Puts the generator on the store."""
        self.stored, self.prefill_batch_size = stored, 1

    # ---- The prefill ----

    def _open(self, batch: Any) -> _Row | None:
        stored, queued = self.stored, self.prompts.pop(batch.uids[0], None)
        if not (stored and queued):
            return None
        store = stored.store.with_salt(queued.salt)
        model, usual = store.identity.model, store.scope
        if not (found := splittable(model, batch, queued.prompt.tokens, queued.prompt.ids)):
            log.info("this prompt is not stored: the model computes it in one piece")
            return None
        prompt, empty = dataclasses.replace(queued.prompt, ids=found[0]), single_cache(model, batch.prompt_cache)
        described = copy.copy(usual.model)
        described.settings = settings_text(empty)
        scope = Scope(usual.link, described, usual.ranks, quantized_from=0).for_request(
            queued.begun_at, stored.cache_write
        )
        spec = CacheSpec(scope, Settings(), store.step_rule, lambda: copy.deepcopy(empty))
        step_size = self.prefill_step_size or DEFAULT_STEP_SIZE
        cold = ColdRun.of(spec.rule, spec.settings, empty, step_size, len(prompt.ids), has_reply=True)
        life = CacheLifecycle(spec, stored.live, prompt, cold)
        opening = life.open(cold.prefill_end, lambda: stored.running, lambda _: None, lambda: None, True, logging.INFO)
        return _Row(batch.uids[0], life, Task(opening), found[1], batch.prompt_cache)

    def _advance_prompt_batch(self) -> Any:
        batch, started = self._prompt_batch, time.perf_counter()
        row = self._prefilling = self._prefilling or self._open(batch)
        if row is None:
            return super()._advance_prompt_batch()
        assert self.stored
        with self._abandoning_on_error():
            if row.opening:
                if not row.opening.advance():
                    time.sleep(0 if len(self._generation_batch) else POLL_SECONDS)
                    return []
                row.opening, row.length = None, len(row.life.conversation.ids)
                row.inputs = PromptInputs(batch)
                row.inputs.skip_to(batch, row.life.prompt.tokens, row.length)
                batch._cached_tokens_per_row, batch._suffix_lens = [row.length], [len(row.life.prompt.ids) - row.length]
                self.stored.running.append(row.life.conversation)
            if row.length >= row.life.cold.prefill_end:
                return self._take_last_token(row)
            self._prefill_row(row)
        self._prompt_time_counter += time.perf_counter() - started
        batch.record_prompt_time(time.perf_counter() - started)
        return []

    def _prefill_row(self, row: _Row) -> None:
        life, batch, start, started = row.life, self._prompt_batch, row.length, time.monotonic()
        assert row.inputs
        ids, cold = life.prompt.ids, life.cold
        for queued in self.prompts.values():  # So that they can start from where they part from this one.
            shared = min(common_length(ids, queued.prompt.ids), len(queued.prompt.ids) - 1, len(ids) - 1)
            if (queued.salt or "") == life.scope.model.salt and shared >= start + TOKENS_WORTH_A_BRANCH:
                life.keep_checkpoint_for_another(shared)
        end = life.prefill.step_end(min(cold.step_end(start, False), cold.prefill_end))
        end = end if row.splits_images else end_outside_images(ids, end)
        batch.prompt_cache, batch.prefill_step_size = list(life.conversation.cache), end - start
        with room_for(life.conversation.cache, len(ids)):
            batch.prompt_step()
        row.inputs.skip_to(batch, life.prompt.tokens, end)
        row.length = end
        life.prefill.complete_step(end)
        seconds = time.monotonic() - started
        life.scope.note_prefill(start, end, seconds)
        run_blocking(life.prefill.send(0 if len(self._generation_batch) else seconds, end >= cold.prefill_end, False))

    def _take_last_token(self, row: _Row) -> Any:
        batch, cache = self._prompt_batch, list(row.life.conversation.cache)
        row.inputs = None  # It holds the prompt's embeddings.
        # Drafts and quantized batches need mlx-vlm's batch classes, even for one reply.
        needs_batch_classes = self.draft_model is not None or self.kv_bits is not None
        stays_alone = not (needs_batch_classes or len(self._generation_batch))
        if not stays_alone:
            self._prefilling = None
            self._finish(row, keeps_live=False)
        batch.prompt_cache = as_batch_of_one(cache, row.cold_cache, row.length) if needs_batch_classes else cache
        progress = super()._advance_prompt_batch()
        if stays_alone:
            row.length, row.life.conversation.is_decoding = row.length + 1, True
            self._prefilling, self._alone = None, row
        return progress

    # ---- The reply ----

    def _extend_generation_batch(self, gen_batch: Any) -> None:
        self._end_reply(keeps_live=False)
        super()._extend_generation_batch(gen_batch)

    def _decode_step(self) -> Any:
        with self._abandoning_on_error():
            responses = super()._decode_step()
        if row := self._alone:
            row.reply.append(responses[0].token)  # A step feeds the model the token that it gives out.
            row.length += 1
            if responses[0].finish_reason:
                self._end_reply(keeps_live=True)
            else:
                row.life.after_decoding_alone(row.length)
        return responses

    # ---- Endings ----

    def _finish(self, row: _Row, keeps_live: bool) -> None:
        """Saves a row's cache. One that goes on in a batch is not kept live, since that would be a second copy."""
        assert self.stored
        life = row.life
        if row.opening:
            row.opening.cancel()
        else:
            self.stored.running.remove(life.conversation)
        try:
            if row.length:
                ids = np.concatenate([life.prompt.ids, np.array(row.reply, np.int64)])[: row.length]
                life.finish(ids, pb.Checkpoint.REPLY if row.reply else pb.Checkpoint.TURN, False, keeps_live)
        except Exception as error:
            device.note_error(error)
            log.exception("a cache could not be kept")
        life.abandon(saves_checkpoints=False)

    def _end_reply(self, keeps_live: bool) -> None:
        row, self._alone = self._alone, None
        if row:
            self._finish(row, keeps_live)

    def _end_prefill(self) -> None:
        row, self._prefilling = self._prefilling, None
        if row:
            self._finish(row, keeps_live=True)

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        """Drops the rows' caches after an error, upon which mlx-vlm fails every request of this generator."""
        try:
            yield
        except BaseException as error:
            device.note_error(error)
            rows, self._prefilling, self._alone = (self._prefilling, self._alone), None, None
            for row in filter(None, rows):
                if self.stored and not row.opening:
                    self.stored.running.remove(row.life.conversation)
                row.life.abandon()
            raise

    def remove(self, uid: int) -> Any:
        self.prompts.pop(uid, None)
        if self._prompt_batch is not None and uid in self._prompt_batch.uids:
            self._end_prefill()
        if self._alone and self._alone.uid == uid:
            self._end_reply(keeps_live=True)
        return super().remove(uid)

    def suspend(self, uid: int) -> Any:
        if self._alone and self._alone.uid == uid:
            self._end_reply(keeps_live=False)
        return super().suspend(uid)

    def close(self) -> None:
        self._end_prefill()
        self._end_reply(keeps_live=False)
        super().close()
