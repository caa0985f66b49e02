"""Takes records out of RAM and the SSD for an eviction: in slices and tails first, so that a sound store is left."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from kvstore.admin.catalog import chains_at
from kvstore.engine.disk_thread import Job
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.records import Kind, Record
from kvstore.ram.entries import Durability
from kvstore.retention.pins import Pins
from kvstore.retention.put_guards import PutGuard, PutGuards
from kvstore.shared import names
from kvstore.shared.tier import SharedTier
from kvstore.ssd.rebuild import batches
from kvstore.v1 import kvstore_pb2 as pb

_RECORDS_PER_SLICE = 250
_MOST_RECORDS_PER_SLICE = 10_000  # A flush may wait for one slice.
_SLICES_OF_A_WHOLE_STORE = 3


def count(records: Iterable[Record], response: pb.EvictResponse) -> None:
    """Adds records to a response's sums."""
    for record in records:
        response.records += 1
        response.bytes += record.size


class Remover:
    """Chooses and removes records, and adds them to a response. What changes the tiers is for the disk thread."""

    def __init__(
        self, tiers: LocalTiers, shared: SharedTier | None, usage_by_model: UsageByModel, guards: PutGuards, pins: Pins
    ) -> None:
        self._tiers, self._shared, self._usage_by_model = tiers, shared, usage_by_model
        self._guards, self._pins = guards, pins

    # ---- Choosing ----

    def below(self, roots: Iterable[bytes]) -> Iterator[Record]:
        """Yields whole chains, children first."""
        tree = self._tiers.tree()
        for root in filter(None, map(tree.find, roots)):
            yield from tree.descendants(root)

    def idle(self, roots: Iterable[bytes], before: int) -> Iterator[Record]:
        """Yields what `remove_idle` would remove."""
        needed: set[bytes] = set()
        for record in self.below(roots):
            key = record.key
            if key in needed or key in self._pins or self._tiers.last_use(key) > before:
                needed.add(record.parent)
            else:
                yield record

    def idle_in_ram(self, roots: Collection[bytes], before: int) -> list[Record]:
        """Returns RAM's records of those chains that have not been used since a stamp."""
        return [e.record for e in self._tiers.ram.entries() if e.record.root in roots and e.used_at <= before]

    # ---- Removing ----

    def demote(self, records: Iterable[Record], response: pb.EvictResponse) -> None:
        """Removes records from RAM alone."""
        ram, keys = self._tiers.ram, [record.key for record in records]
        count(ram.demote(keys), response)
        count(ram.drop([key for key in keys if ram.entry(key)]), response)

    def wipe(self, response: pb.EvictResponse) -> None:
        """Removes everything."""
        ssd, ram = self._tiers.ssd, self._tiers.ram
        response.bytes = sum(model.totals.bytes for model in self._usage_by_model.models())
        lacking = sum(1 for entry in ram.entries() if not (ssd and ssd.has(entry.record.key)))
        response.records = lacking + (ssd.usage().records if ssd else 0)
        if ssd:
            ssd.wipe()
        ram.left_the_ssd([], Durability.SPARE)  # A put that is under way must look for its parents again.
        ram.drop([entry.record.key for entry in ram.entries()])
        self._pins.keep_only(lambda key: False)
        self._usage_by_model.recount()

    def remove_chains(self, roots: Iterable[bytes], response: pb.EvictResponse) -> Job[None]:
        """Removes whole chains."""
        # Keys are hashes, so each slice rewrites pages all over the index. Slices of a fixed size would rewrite a
        # large one many times over.
        num_stored = self._tiers.ssd.usage().records if self._tiers.ssd else 0
        size = min(max(num_stored // _SLICES_OF_A_WHOLE_STORE, _RECORDS_PER_SLICE), _MOST_RECORDS_PER_SLICE)
        yield from self._account_for(self._removing(batches(self.below(roots), size)), (), response)

    def remove_idle(self, roots: Collection[bytes], before: int, response: pb.EvictResponse) -> Job[None]:
        """Removes the records of those chains that are not pinned, and have not been used since a stamp."""
        yield from self._account_for(self._removing(self._idle_batches(roots, before)), roots, response)

    def remove_unguarded(
        self, records: Sequence[Record], puts: Sequence[PutGuard], response: pb.EvictResponse
    ) -> Job[list[Record]]:
        """Removes the records on which none of those puts counts, and returns the others."""
        spared = {record.key: record for record in records}

        def removed() -> Iterator[list[Record]]:
            for batch in batches(records, _RECORDS_PER_SLICE):
                with self._guards.removing(batch, puts) as unguarded:
                    self._tiers.remove(unguarded)
                for record in unguarded:
                    del spared[record.key]
                yield unguarded

        yield from self._account_for(removed(), {record.root for record in records}, response)
        return list(spared.values())

    def _removing(self, chosen: Iterable[list[Record]]) -> Iterator[list[Record]]:
        for batch in chosen:
            self._tiers.remove(batch)
            yield batch

    def _account_for(
        self, removed: Iterable[list[Record]], roots_to_hide_in: Iterable[bytes], response: pb.EvictResponse
    ) -> Job[None]:
        """Counts and unpins each batch, and keeps the records of some chains from coming back from the bucket."""
        # Looked up first, since a chain's root may go with its last record.
        chains = chains_at(self._tiers.tree(), roots_to_hide_in if self._shared else ())
        folders, pinned = {chain.root.key: names.chain_folder(chain) for chain in chains}, []
        try:
            for batch in removed:
                count(batch, response)
                pinned += [record.key for record in batch if record.key in self._pins]
                for record in batch:
                    if self._shared and record.root in folders:
                        self._shared.hide_record(folders[record.root], record)
                yield
        finally:
            self._pins.forget(pinned)

    def _idle_batches(self, roots: Collection[bytes], before: int) -> Iterator[list[Record]]:
        tiers = self._tiers

        def is_in_use(record: Record) -> bool:
            entry = tiers.ram.entry(record.key)
            return record.root not in roots or (entry is not None and entry.used_at > before)

        while tiers.ssd and (batch := tiers.ssd.evict(lambda record: not is_in_use(record), before)):
            yield batch
        for record in sorted(self.idle_in_ram(roots, before), key=lambda each: (-each.end, each.kind == Kind.BLOCK)):
            is_on_ssd = tiers.ssd is not None and tiers.ssd.has(record.key)
            is_kept = is_on_ssd or record.key in self._pins or is_in_use(record)
            if not (is_kept or tiers.tree().has_children(record.key)):
                yield [record]
