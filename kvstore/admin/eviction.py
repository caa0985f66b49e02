"""Evictions that someone asked for."""

import itertools
import time
from collections.abc import Iterable, Iterator

from kvstore.admin.catalog import Selection, chain_totals
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.writer import Writer
from kvstore.format.records import Chain, Kind, Record
from kvstore.matching.prompt import Prompt
from kvstore.retention.pins import Pins
from kvstore.retention.pruning import own_records
from kvstore.shared.tier import SharedTier
from kvstore.ssd.rebuild import batches
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

# One prompt's holes are worth moving a volume for only if they are most of it.
_WASTE_AFTER_A_PROMPT = 0.5


class Eviction:
    def __init__(
        self,
        tiers: LocalTiers,
        writer: Writer,
        pins: Pins,
        shared: SharedTier | None,
        request: pb.EvictRequest,
    ) -> None:
        self._tiers, self._writer, self._pins, self._shared, self._request = (
            tiers,
            writer,
            pins,
            shared,
            request,
        )
        self._response = pb.EvictResponse(has_shared_tier=shared is not None)
        if request.everything == request.HasField("target"):
            raise InvalidInput("say what to evict: a target, or everything")
        if request.shared and shared is None:
            raise InvalidInput("this daemon has no shared tier")
        if request.shared and (request.ram_only or request.idle_seconds):
            raise InvalidInput("the shared tier is not evicted by age or from RAM only; use `kvstore-cli trim`")
        self._selection = None if request.everything else Selection(tiers, request.target)
        self._tokens = self._selection.tokens if self._selection else b""
        if self._tokens and request.idle_seconds:
            raise InvalidInput("an age applies to models, not to one prompt")
        self._chains = self._selection.chains if self._selection else [c for c, _ in chain_totals(tiers)]
        self._by_root = {chain.root.key: chain for chain in self._chains}
        self._before = max(time.time_ns() - request.idle_seconds * 10**9, 0)

    def run(self) -> pb.EvictResponse:
        request, shared = self._request, self._shared
        if shared and request.shared:
            # The bucket first: if it is away, nothing has changed and the call can simply be repeated.
            with shared.uploads.paused():
                self._response.shared_objects = shared.delete(self._selection)
                self._writer.call(self._remove)
        elif request.ram_only:
            self._writer.flush()
            self._writer.call(self._demote)
        else:
            self._writer.call(self._remove)
        self._tiers.ram.fit(idle_seconds=0)
        return self._response

    def _count(self, records: list[Record]) -> None:
        self._response.records += len(records)
        self._response.bytes += sum(record.size for record in records)

    def _selected(self, chain: Chain) -> Iterable[Record]:
        tree = self._tiers.tree()
        return own_records(Prompt(tree, chain, self._tokens)) if self._tokens else tree.descendants(chain.root)

    def _resident(self) -> list[Record]:
        entries = self._tiers.ram.entries()
        return [e.record for e in entries if e.record.root in self._by_root and e.used_at <= self._before]

    def _demote(self) -> None:
        ram = self._tiers.ram
        chosen = itertools.chain(*map(self._selected, self._chains)) if self._tokens else self._resident()
        keys = [record.key for record in chosen]
        self._count(ram.demote(keys))
        self._count(ram.drop(key for key in keys if ram.entry(key)))

    def _remove(self) -> None:
        if self._request.idle_seconds:
            removals = self._idle()
        else:
            removals = (batch for chain in self._chains for batch in batches(self._selected(chain)))
        partial = bool(self._tokens or self._request.idle_seconds)
        for batch in removals:
            self._tiers.remove(batch)
            self._pins.forget(record.key for record in batch)
            self._count(batch)
            if self._shared and partial:
                for record in batch:
                    self._shared.evicted.add_record(self._by_root[record.root], record)
        if self._shared:
            if not partial:
                self._shared.hide(self._selection)
            self._shared.save_evictions()
        if (space := self._writer.space) and (ssd := self._tiers.ssd):
            if ssd.needs_repair and space.can_repair():
                ssd.repair()  # A damaged volume takes no deletes, and a crash would bring its records back.
                self._tiers.reconcile()
            space.give_back(_WASTE_AFTER_A_PROMPT if self._tokens else 0)

    def _idle(self) -> Iterator[list[Record]]:
        """Records unused since the time, tails first."""
        tiers, space = self._tiers, self._writer.space

        def in_use(record: Record) -> bool:
            entry = tiers.ram.entry(record.key)
            return record.root not in self._by_root or (entry is not None and entry.used_at > self._before)

        while space and (batch := space.evict(2**62, self._before, in_use)):
            yield batch
        tree = tiers.tree()
        for record in sorted(self._resident(), key=lambda record: (-record.end, record.kind == Kind.BLOCK)):
            on_ssd = tiers.ssd is not None and tiers.ssd.has(record.key)
            if not (on_ssd or record.key in self._pins or tree.has_children(record.key)):
                yield [record]
