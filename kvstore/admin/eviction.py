"""Evictions that someone asked for."""

from collections.abc import Callable, Iterator

from kvstore.admin.catalog import Catalog, chains_at
from kvstore.engine.disk_thread import DiskThread, Job
from kvstore.engine.flushing import Flusher
from kvstore.engine.misses import Misses
from kvstore.engine.prefetcher import Prefetcher
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.clock import Clock
from kvstore.format.records import Kind, Record
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import Prompt
from kvstore.ram import memory
from kvstore.ram.entries import Durability
from kvstore.retention.pins import Pins
from kvstore.retention.pruning import own_records
from kvstore.retention.put_guards import PutGuards
from kvstore.shared import names
from kvstore.shared.tier import SharedTier
from kvstore.ssd.rebuild import batches
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

# One prompt's holes are worth moving a volume for only if they are most of it.
_WASTE_AFTER_A_PROMPT = 0.5
_RECORDS_PER_SLICE = 250


class Eviction:
    """Carries out one request to evict.

    It removes in slices, tails first, so what is left at any moment is a sound store.
    """

    def __init__(
        self,
        request: pb.EvictRequest,
        *,
        catalog: Catalog,
        tiers: LocalTiers,
        shared: SharedTier | None,
        ssd_manager: SsdManager,
        disk_thread: DiskThread,
        prefetcher: Prefetcher,
        flusher: Flusher,
        usage_by_model: UsageByModel,
        guards: PutGuards,
        pins: Pins,
        misses: Misses,
        clock: Clock,
    ) -> None:
        self._request, self._tiers, self._shared, self._ssd_manager = request, tiers, shared, ssd_manager
        self._disk_thread, self._prefetcher, self._flusher = disk_thread, prefetcher, flusher
        self._usage_by_model, self._guards, self._pins, self._misses = usage_by_model, guards, pins, misses
        self._response = pb.EvictResponse(has_shared_tier=shared is not None)
        if request.everything == request.HasField("target"):
            raise InvalidInput("say what to evict: a target, or everything")
        if request.shared and shared is None:
            raise InvalidInput("this daemon has no shared tier")
        if request.shared and (request.ram_only or request.idle_seconds):
            raise InvalidInput("the shared tier is not evicted by age or from RAM only; use `kvstore-cli trim`")
        if not request.ram_only:
            ssd_manager.check_present()
        self._selection = None if request.everything else catalog.select(request.target)
        self._tokens = self._selection.tokens if self._selection else b""
        if self._tokens and request.idle_seconds:
            raise InvalidInput("an age applies to models, not to one prompt")
        self._roots = set(self._selection.roots if self._selection else usage_by_model.roots())
        self._before = clock.now() - request.idle_seconds * 10**9

    def preview(self) -> pb.EvictResponse:
        """Counts what `run` would remove from this machine, and removes nothing."""
        tiers, request = self._tiers, self._request
        if request.ram_only:
            records = self._selected() if self._tokens else iter(self._idle_in_ram())
            records = (record for record in records if tiers.ram.entry(record.key))
        else:
            records = self._would_go_as_idle() if request.idle_seconds else self._selected()
        for record in records:
            self._count([record])
        return self._response

    def _would_go_as_idle(self) -> Iterator[Record]:
        needed: set[bytes] = set()
        for record in self._selected():
            key = record.key
            if key in needed or key in self._pins or self._tiers.last_use(key) > self._before:
                needed.add(record.parent)
            else:
                yield record

    def run(self) -> pb.EvictResponse:
        """Removes what was selected, gives its space back, and returns how much that was."""
        request, shared, disk_thread = self._request, self._shared, self._disk_thread
        if shared and request.shared:
            # The bucket first: if it is away, nothing has changed and the call can simply be repeated.
            with shared.paused():
                self._response.shared_objects = self._delete_from_bucket(shared)
                disk_thread.submit_job(self._remove()).result()
        elif request.ram_only:
            self._prefetcher.forget_all()
            self._flusher.flush_to_ssd()
            disk_thread.call(self._demote)
        else:
            disk_thread.submit_job(self._remove()).result()
        self._tiers.ram.fit(idle_seconds=0)
        found_nothing_old = request.idle_seconds and not self._response.records
        if not (request.ram_only or found_nothing_old):
            self._misses.forget_text(self._selection.model_id if self._selection else None)
        if not self._tokens:
            memory.trim_heap()
        return self._response

    def _count(self, records: list[Record]) -> None:
        self._response.records += len(records)
        self._response.bytes += sum(record.size for record in records)

    def _selected(self) -> Iterator[Record]:
        """Yields the records that the request covers, children first."""
        tree = self._tiers.tree()
        if self._tokens:
            for chain in chains_at(tree, self._roots):
                yield from own_records(Prompt(tree, chain, self._tokens))
        else:
            for root in filter(None, map(tree.find, self._roots)):
                yield from tree.descendants(root)

    def _idle_in_ram(self) -> list[Record]:
        entries = self._tiers.ram.entries()
        return [e.record for e in entries if e.record.root in self._roots and e.used_at <= self._before]

    def _demote(self) -> None:
        ram = self._tiers.ram
        keys = [record.key for record in (self._selected() if self._tokens else self._idle_in_ram())]
        self._count(ram.demote(keys))
        self._count(ram.drop([key for key in keys if ram.entry(key)]))

    def _remove(self) -> Job[None]:
        tiers = self._tiers
        if self._selection is None and not self._request.idle_seconds:
            self._wipe()
        else:
            yield from self._remove_in_slices()
        if self._shared and not (self._tokens or self._request.idle_seconds):
            self._shared.hide_folder(self._folder())
        # A damaged volume takes no deletes, and a crash would bring its records back. The disk thread repairs it now.
        yield
        if ssd := tiers.ssd:
            yield from ssd.give_back(_WASTE_AFTER_A_PROMPT if self._tokens else 0)
        self._pins.save()
        if not (self._tokens or self._request.idle_seconds):
            self._ssd_manager.forget_ghosts()
        if self._shared:
            self._shared.save_evictions()

    def _wipe(self) -> None:
        ssd, ram = self._tiers.ssd, self._tiers.ram
        self._response.bytes = sum(model.totals.bytes for model in self._usage_by_model.models())
        lacking = sum(1 for entry in ram.entries() if not (ssd and ssd.has(entry.record.key)))
        self._response.records = lacking + (ssd.usage().records if ssd else 0)
        if ssd:
            ssd.wipe()
        ram.left_the_ssd([], Durability.SPARE)  # A put that is under way must look for its parents again.
        ram.drop([entry.record.key for entry in ram.entries()])
        self._pins.keep_only(lambda key: False)
        self._usage_by_model.recount()

    def _remove_in_slices(self) -> Job[None]:
        is_partial = bool(self._tokens or self._request.idle_seconds)
        # Looked up first, since a chain's root may go with its last record.
        chains = chains_at(self._tiers.tree(), self._roots if self._shared and is_partial else ())
        folders = {chain.root.key: names.chain_folder(chain) for chain in chains}
        for batch in self._remove_idle() if self._request.idle_seconds else self._remove_selected():
            self._pins.forget(record.key for record in batch)
            self._count(batch)
            for record in batch:
                if self._shared and record.root in folders:
                    self._shared.hide_record(folders[record.root], record)
            yield

    def _remove_selected(self) -> Iterator[list[Record]]:
        """Removes the selected records, and yields each batch.

        A prompt that is put meanwhile keeps the rows that it shares with the one that goes.
        """
        guards = self._guards
        with guards.watching() as puts:
            for batch in batches(self._selected(), _RECORDS_PER_SLICE):
                with guards.removing(batch, puts if self._tokens else ()) as unguarded:
                    self._tiers.remove(unguarded)
                yield unguarded

    def _remove_idle(self) -> Iterator[list[Record]]:
        for batch in self._idle():
            self._tiers.remove(batch)
            yield batch

    def _idle(self) -> Iterator[list[Record]]:
        """Yields batches of the records that have not been used since the request's time, tails first."""
        tiers = self._tiers

        def is_in_use(record: Record) -> bool:
            entry = tiers.ram.entry(record.key)
            return record.root not in self._roots or (entry is not None and entry.used_at > self._before)

        while tiers.ssd and (batch := tiers.ssd.evict(lambda record: not is_in_use(record), self._before)):
            yield batch
        for record in sorted(self._idle_in_ram(), key=lambda record: (-record.end, record.kind == Kind.BLOCK)):
            is_on_ssd = tiers.ssd is not None and tiers.ssd.has(record.key)
            is_kept = is_on_ssd or record.key in self._pins or is_in_use(record)
            if not (is_kept or tiers.tree().has_children(record.key)):
                yield [record]

    # ---- The bucket ----

    def _folder(self) -> str:
        selection = self._selection
        if selection is None:
            return names.TOP
        if selection.scope is None:
            return f"{names.TOP}/{selection.model_id}"
        return names.scope_folder(selection.model_id, selection.scope)

    def _delete_from_bucket(self, shared: SharedTier) -> int:
        """Deletes the selection from the bucket, and returns the number of objects. Raises Unavailable."""
        selection, folder = self._selection, self._folder()
        if selection is None or not selection.tokens:
            return shared.delete_folder(folder)
        remote = shared.explore(folder)
        chains = selection.chains() if selection.model is None else chains_of(remote.tree, selection.model)
        records = []
        for chain in list(chains):
            remote.add_blocks(chain, selection.tokens)
            records += own_records(Prompt(remote.tree, chain, selection.tokens))
        return shared.delete_records(folder, remote.tree, records)


def evict(
    request: pb.EvictRequest,
    is_preview: bool,
    *,
    new_eviction: Callable[[pb.EvictRequest], Eviction],
    catalog: Catalog,
    misses: Misses,
    has_shared_tier: bool,
) -> pb.EvictResponse:
    """Evicts what a request names, or only counts it. A tenant is evicted model by model."""
    response, requests = pb.EvictResponse(has_shared_tier=has_shared_tier), [request]
    if request.HasField("tenant"):
        if request.everything or request.HasField("target"):
            raise InvalidInput("a tenant is given in place of a target")
        models, unmatched = catalog.models_of_tenant(request)
        response.unmatched.extend(unmatched)
        options = {"idle_seconds": request.idle_seconds, "ram_only": request.ram_only, "shared": request.shared}
        requests = [pb.EvictRequest(target=pb.Target(model=model), **options) for model in models]  # type: ignore[arg-type]
        if not (is_preview or request.ram_only or request.idle_seconds or request.tenant.name):
            misses.forget_text(None)  # Also of models that have nothing stored any more.
    for each in requests:
        eviction = new_eviction(each)
        done = eviction.preview() if is_preview else eviction.run()
        response.records += done.records
        response.bytes += done.bytes
        if done.HasField("shared_objects"):
            response.shared_objects += done.shared_objects
    return response
