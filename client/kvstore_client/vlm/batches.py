"""mlx-vlm's BatchGenerator on the store.

Prompts are prefilled one at a time and unpadded, each as one of our turns. A turn goes on through its reply for as
long as that is decoded alone. It ends before its rows join a batch, so nothing that is stored has met padding.
"""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mlx_vlm.generate import ar

from kvstore.wire.errors import InvalidInput
from kvstore.wire.images import before_image
from kvstore_client.codecs.registry import has_codec
from kvstore_client.engines import new_cache
from kvstore_client.generation.claim import POLL_SECONDS, Claim
from kvstore_client.generation.conversation import Conversation
from kvstore_client.generation.live import LiveCaches
from kvstore_client.generation.resuming import resume
from kvstore_client.generation.settings import Settings
from kvstore_client.generation.stops import TOKENS_WORTH_A_BRANCH, Prompt
from kvstore_client.generation.turn import DEFAULT_STEP_SIZE, Runner
from kvstore_client.scope import Scope
from kvstore_client.store import ModelStore
from kvstore_client.tensors.layers import Cache, leaves
from kvstore_client.tokens import common_length
from kvstore_client.vlm.turn import VlmTurn, as_batch_of_one, settings_text, single_cache, splittable

log = logging.getLogger("kvstore_client")


@dataclass
class Worker:
    """What all the generators of one loaded model share. The server has one for each set of sampling settings."""

    store: ModelStore
    live: LiveCaches
    running: list[Conversation] = field(default_factory=list)


@dataclass(frozen=True)
class Ask:
    prompt: Prompt
    salt: str | None


@dataclass
class _Prefill:
    """The prompt that is being prefilled, or waits for another worker."""

    scope: Scope
    prompt: Prompt
    splits_images: bool
    claim: Claim
    cold: Cache
    """What mlx-vlm would have computed it on."""
    cache: Cache
    turn: VlmTurn | None = None


def joined_salt(outer: str | None, inner: str | None) -> str | None:
    """Joined by a newline. `inner` may not hold one, so the client that chooses it cannot forge a joined salt."""
    if inner and "\n" in inner:
        raise InvalidInput("a tenant's salt cannot hold a line break")
    return "\n".join(filter(None, (outer, inner))) or None


def unknown_classes(model: Any) -> list[str]:
    return sorted({type(layer).__name__ for layer in leaves(new_cache(model)) if not has_codec(type(layer))})


class StoredBatchGenerator(ar.BatchGenerator):  # type: ignore[misc]
    """It is the stock one until it has a worker, and for any prompt that has no `Ask`."""

    _prompt_batch: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.worker: Worker | None = None
        self.asks: dict[int, Ask] = {}
        """By uid, for the prompts that are queued."""
        self._prefill: _Prefill | None = None
        self._alone: tuple[int, VlmTurn] | None = None
        """The uid and the turn of a reply that has the generation batch to itself."""
        super().__init__(*arguments, **options)

    def attach(self, worker: Worker) -> None:
        self.worker, self.prefill_batch_size = worker, 1

    # ---- The prefill ----

    def _open(self, batch: Any) -> _Prefill | None:
        ask = self.asks.pop(batch.uids[0], None)
        if not (self.worker and ask):
            return None
        model = self.worker.store.identity.model
        if not (found := splittable(model, batch, ask.prompt)):
            log.info("this prompt is not stored: the model computes it in one piece")
            return None
        prompt, splits_images = found
        cache, usual = single_cache(model, batch.prompt_cache), self.worker.store.with_salt(ask.salt).scope
        described = copy.copy(usual.model)
        described.settings = settings_text(cache)
        scope = Scope(usual.link, described, usual.ranks, quantized_from=0)
        scope.link.saver.drain(scope.link.saver.patience)  # It may hit an earlier save, or take over its buffers.
        claim = Claim(scope, prompt.ids[:-1], self.worker.live.shared_with(scope, prompt.ids, self.worker.running))
        return _Prefill(scope, prompt, splits_images, claim, batch.prompt_cache, cache)

    def _begin(self, prefill: _Prefill) -> VlmTurn:
        assert self.worker
        worker = self.worker
        conversation, start = resume(
            worker.live,
            prefill.scope,
            prefill.prompt.ids,
            lambda: prefill.cache,
            running=worker.running,
            hit_log_level=logging.INFO,
        )
        prefill.cache = []
        runner = Runner(worker.store.identity.model, Settings(), self.prefill_step_size or DEFAULT_STEP_SIZE)
        turn = VlmTurn(
            runner,
            prefill.prompt,
            conversation,
            start.matched,
            prefill.claim,
            self._prompt_batch,
            prefill.splits_images,
        )
        worker.running.append(conversation)
        return turn

    def _stop_for_the_queue(self, turn: VlmTurn) -> None:
        """So that the prompts behind this one can start from where they part from it."""
        ids, salt = turn.prompt.ids, turn.conversation.scope.model.salt
        for ask in self.asks.values():
            shared = before_image(ids, min(common_length(ids, ask.prompt.ids), len(ask.prompt.ids) - 1, len(ids) - 1))
            if (ask.salt or "") == salt and shared >= turn.length + TOKENS_WORTH_A_BRANCH:
                turn.stop_for_another(shared)

    def _advance_prompt_batch(self) -> Any:
        batch, started = self._prompt_batch, time.perf_counter()
        prefill = self._prefill = self._prefill or self._open(batch)
        if prefill is None:
            return super()._advance_prompt_batch()
        with self._abandoning_on_error():
            if prefill.turn is None and prefill.claim.must_wait(lambda: None):
                time.sleep(0 if len(self._generation_batch) else POLL_SECONDS)
                return []
            turn = prefill.turn = prefill.turn or self._begin(prefill)
            if turn.is_prefilled:
                return self._take_last_token(prefill, turn)
            turn.step_limit = self._prefill_chunk_size(1) or turn.step_limit
            self._stop_for_the_queue(turn)
            turn.prefill_step(may_wait=not len(self._generation_batch))
        self._prompt_time_counter += time.perf_counter() - started
        batch.record_prompt_time(time.perf_counter() - started)
        return []

    def _take_last_token(self, prefill: _Prefill, turn: VlmTurn) -> Any:
        batch, cache = self._prompt_batch, list(turn.conversation.cache)
        turn.end_prefill()
        # Drafts and quantized batches need mlx-vlm's batch classes, even for one reply.
        needs_batch_classes = self.draft_model is not None or self.kv_bits is not None
        stays_alone = not (needs_batch_classes or len(self._generation_batch))
        if not stays_alone:
            self._prefill = None
            self._finish(turn, keeps_it_live=False)
        batch.prompt_cache = as_batch_of_one(cache, prefill.cold, turn.length) if needs_batch_classes else cache
        uid = batch.uids[0]
        progress = super()._advance_prompt_batch()
        if stays_alone:
            turn.length, turn.conversation.is_decoding = turn.length + 1, True
            self._prefill, self._alone = None, (uid, turn)
        return progress

    # ---- The reply ----

    def _extend_generation_batch(self, gen_batch: Any) -> None:
        self._end_reply(keeps_it_live=False)
        super()._extend_generation_batch(gen_batch)

    def _decode_step(self) -> Any:
        with self._abandoning_on_error():
            responses = super()._decode_step()
        if self._alone:
            turn = self._alone[1]
            turn.reply.append(responses[0].token)  # A step feeds the model the token that it gives out.
            turn.length += 1
            if responses[0].finish_reason:
                self._end_reply(keeps_it_live=True)
            else:
                turn.after_decoding_alone()
        return responses

    # ---- Endings ----

    def _finish(self, turn: VlmTurn, keeps_it_live: bool) -> None:
        """A cache that goes on in a batch is not kept live, since that would be a second copy."""
        assert self.worker
        conversation, saving = turn.conversation, None
        self.worker.running.remove(conversation)
        try:
            saving = turn.finish()
            if keeps_it_live and len(conversation.ids) and not conversation.backup.was_refused:
                self.worker.live.keep(conversation)
        except Exception:
            log.exception("a cache could not be kept")
        turn.claim.close_after(saving)

    def _end_reply(self, keeps_it_live: bool) -> None:
        alone, self._alone = self._alone, None
        if alone:
            self._finish(alone[1], keeps_it_live)

    def _end_prefill(self) -> None:
        prefill, self._prefill = self._prefill, None
        if prefill and prefill.turn:
            self._finish(prefill.turn, keeps_it_live=True)
        elif prefill:
            prefill.claim.close()

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        """mlx-vlm then fails every request of this generator."""
        try:
            yield
        except BaseException:
            prefill, alone, self._prefill, self._alone = self._prefill, self._alone, None, None
            for turn in (prefill.turn if prefill else None, alone[1] if alone else None):
                if turn and self.worker:
                    self.worker.running.remove(turn.conversation)
                    turn.claim.close_after(turn.abandon())
            if prefill and not prefill.turn:
                prefill.claim.close()
            raise

    def remove(self, uid: int) -> Any:
        self.asks.pop(uid, None)
        if self._prompt_batch is not None and uid in self._prompt_batch.uids:
            self._end_prefill()
        if self._alone and self._alone[0] == uid:
            self._end_reply(keeps_it_live=True)
        return super().remove(uid)

    def suspend(self, uid: int) -> Any:
        if self._alone and self._alone[0] == uid:
            self._end_reply(keeps_it_live=False)
        return super().suspend(uid)

    def close(self) -> None:
        self._end_prefill()
        self._end_reply(keeps_it_live=False)
        super().close()
