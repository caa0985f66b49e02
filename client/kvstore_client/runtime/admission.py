"""Lets a prompt start only once its cache fits into memory. A failed allocation would take others along."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx

from kvstore.wire.addresses import UnixAddress
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import Parkable, Pause, WaitingFor, off_thread
from kvstore_client.runtime import memory
from kvstore_client.runtime.memory import Footprint, Supply
from kvstore_client.runtime.prefill import trace
from kvstore_client.runtime.sequence import Sequence

# A prompt that takes less is not worth the check, and runs even beside a model that is over the GPU's limit by itself.
_LEAST_BYTES_TO_CHECK = 64 * MIB
# For a step's activations, the slices that are being saved, and the stacks of new threads.
_SLACK_BYTES = 256 * MIB


class InsufficientMemory(InvalidInput):
    """Refuses one prompt, whose cache does not fit."""

    def __init__(self, message: str, most_tokens: int) -> None:
        super().__init__(message)
        self.most_tokens = most_tokens
        """About how many tokens would have fitted."""


def _num_heads(module: Any) -> int:
    settings = getattr(module, "args", None) or getattr(module, "config", None)
    text = getattr(settings, "text_config", None) or settings
    count = text.get("num_attention_heads") if isinstance(text, dict) else getattr(text, "num_attention_heads", None)
    return count if isinstance(count, int) else 0


def footprint_of(seq: Sequence) -> Footprint:
    """Returns the footprint of a sequence's models, for which their Python runs once, on one token."""
    known, key = seq.spec.scope.link.footprints, (seq.spec.scope.model.id, seq.spec.scope.model.settings)
    if key not in known:
        cache = seq.spec.new_cache()
        num_layers = len(seq.model.new_cache()) if seq.draft else len(cache)
        trace(seq.model, cache[:num_layers], 1)
        if seq.draft:
            trace(seq.draft, cache[num_layers:], 1)
        known[key] = Footprint.of(cache, _num_heads(seq.model.module))
    footprint: Footprint = known[key]
    return footprint


class Admission:
    """Makes room for one sequence: idle caches go, the daemon shrinks, and then running requests are waited for."""

    def __init__(
        self, seq: Sequence, live: LiveCaches, others: Callable[[], list[Sequence]], running_bytes: Callable[[], int]
    ) -> None:
        """`others` returns the sequences that have been admitted, and `running_bytes` what their caches take."""
        self._seq, self._live, self._others, self._running_bytes = seq, live, others, running_bytes
        self._scope, self._footprint = seq.life.scope, footprint_of(seq)
        self._cache_bytes = self._footprint.cache_bytes(len(seq.prompt.ids), seq.cold, seq.spec.settings)
        self._deficit = 0
        """What the machine lacked when it was last looked at."""

    def wait(self) -> Parkable[None]:
        """Parks until the sequence fits, and reserves its bytes. Raises InsufficientMemory if it never will."""
        ranks = self._scope.ranks
        while ranks.any(bool(self._drop_idle_caches())):
            company = self._others()
            yield from off_thread(WaitingFor.MEMORY, self._ask_daemon)
            if not ranks.any(bool(short := self._drop_idle_caches())):
                break
            if not company:
                raise self._refusal(short[0] if short else None)
            while all(each in self._others() for each in company):
                yield Pause(WaitingFor.MEMORY)
        self._seq.reserved_bytes = max(self._cache_bytes - self._own_cache()[1], 0)

    def _own_cache(self) -> tuple[Conversation | None, int]:
        """Returns the idle conversation that the sequence will take over, if any, and its bytes."""
        ids = self._seq.prompt.ids
        with self._live.looking_at_best(self._scope, ids) as source:
            return (source, source.nbytes) if source and source.is_continued_by(ids) else (None, 0)

    @property
    def _needed_bytes(self) -> int:
        seq, ids = self._seq, self._seq.prompt.ids
        step = min(seq.cold.step_size, len(ids) - self._live.shared_with(self._scope, ids))
        return self._cache_bytes + self._footprint.step_bytes(step, len(ids), seq.spec.settings)

    def _drop_idle_caches(self) -> list[Supply]:
        """Lets the oldest go until the sequence fits, and returns the supplies that are still short."""
        (own, own_bytes), needed = self._own_cache(), self._needed_bytes
        reserved = sum(each.reserved_bytes for each in self._others())
        supplies = memory.supplies() if needed - own_bytes >= _LEAST_BYTES_TO_CHECK else []
        # Nobody else should lose anything for a prompt that would not fit even then.
        freeable = self._live.nbytes + self._running_bytes() + self._scope.link.saver.held_bytes
        hopeless = [each for each in supplies if needed + _SLACK_BYTES > each.most_bytes + freeable]
        if self._scope.ranks.any(bool(hopeless)):
            raise self._refusal(
                hopeless[0]._replace(free_bytes=hopeless[0].most_bytes + freeable) if hopeless else None
            )
        wanted = needed - own_bytes + reserved + _SLACK_BYTES
        while short := [each for each in supplies if each.free_bytes < wanted]:
            if not self._live.drop_oldest(but=own):
                break
            mx.clear_cache()
            supplies = memory.supplies()
        self._deficit = max((wanted - each.free_bytes for each in short if each.is_shared_with_daemon), default=0)
        return short

    def _ask_daemon(self) -> None:
        """Waits for saves, which hold buffers, and has a daemon on this machine give up what the machine lacks."""
        link = self._scope.link
        link.saver.drain(link.saver.patience)
        if self._deficit and isinstance(link.connection.address, UnixAddress):
            with suppress(Unavailable):
                link.shrink(self._deficit)

    def _refusal(self, supply: Supply | None) -> InsufficientMemory:
        needs = (
            f"a prompt of {len(self._seq.prompt.ids):,} tokens needs {format_size(self._needed_bytes + _SLACK_BYTES)}"
        )
        has = f"{supply.name} has room for {format_size(max(supply.free_bytes, 0))}" if supply else "a rank has less"
        share = max(supply.free_bytes - _SLACK_BYTES, 0) / self._needed_bytes if supply else 1
        num_tokens = len(self._seq.prompt.ids)
        return InsufficientMemory(
            f"not enough memory: {needs}, and {has}", min(int(num_tokens * share), num_tokens - 1)
        )
