"""Evictions that someone asked for. When one returns, neither the files nor the workers have what it removed."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from kvstore.admin.catalog import Catalog, Selection
from kvstore.admin.prompt_eviction import PromptEviction
from kvstore.admin.removing import Remover, count
from kvstore.engine.disk_thread import DiskThread, Job
from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.flushing import Flusher
from kvstore.engine.misses import Misses
from kvstore.engine.prefetcher import Prefetcher
from kvstore.engine.scrubber import Scrubber
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.clock import Clock
from kvstore.format.evictions import exactly, prefix_of
from kvstore.format.records import Record, tenant_digest
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import Prompt
from kvstore.ram import memory
from kvstore.retention.erasure import Cut, Erasure
from kvstore.retention.pins import Pins
from kvstore.retention.put_guards import PutGuards
from kvstore.shared import names
from kvstore.shared.tier import SharedTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, Unavailable

_ATTEMPTS_THAT_SPARE_PUTS = 4
_SECONDS_FOR_A_PUT = 5.0


def _check(request: pb.EvictRequest, has_shared_tier: bool) -> None:
    if request.HasField("tenant"):
        if request.everything or request.HasField("target"):
            raise InvalidInput("a tenant is given in place of a target")
    elif request.everything == request.HasField("target"):
        raise InvalidInput("say what to evict: a target, or everything")
    if request.shared and not has_shared_tier:
        raise InvalidInput("this daemon has no shared tier")
    if request.shared and (request.ram_only or request.idle_seconds):
        raise InvalidInput("the shared tier is not evicted by age or from RAM only; use `kvstore-cli trim`")
    if (request.target.tokens or request.target.prompt) and request.idle_seconds:
        raise InvalidInput("an age applies to models, not to one prompt")


class _Subject:
    """Resolves a request to its chains, its folders in the bucket, and the words in which workers hear of it."""

    def __init__(self, request: pb.EvictRequest, catalog: Catalog, usage_by_model: UsageByModel, pins: Pins) -> None:
        self._request, self._catalog, self._usage_by_model = request, catalog, usage_by_model
        self.response, self.notice = pb.EvictResponse(), pb.Eviction(idle_seconds=request.idle_seconds)
        self.prompt: PromptEviction | None = None
        self.folders = [names.TOP]
        self._selection: Selection | None = None
        if request.HasField("tenant"):
            self.notice.tenant = tenant_digest(request.tenant.salt)
            self.notice.model_id = catalog.model_named(request.tenant.name) if request.tenant.name else ""
            self._find_tenant()
        elif request.HasField("target"):
            self._selection = selection = catalog.select(request.target)
            self.prompt = PromptEviction(selection, catalog, pins) if selection.tokens else None
            self.notice.model_id, self.notice.scope = selection.model_id, selection.scope or b""
            if selection.scope:
                self.folders = [names.scope_folder(selection.model_id, selection.scope)]
            else:
                self.folders = [f"{names.TOP}/{selection.model_id}"]

    def _find_tenant(self) -> list[bytes]:
        tenant = self._catalog.tenant(self._request)
        self.response.unmatched[:], self.response.unlabelled[:] = tenant.unmatched, tenant.unlabelled
        self.folders = [names.scope_folder(each.model_id, each.scope) for each in tenant.scopes]
        return [root for each in tenant.scopes for root in each.roots]

    def roots(self) -> set[bytes]:
        """Returns the roots of the chains that the request covers now."""
        if self._request.HasField("tenant"):
            return set(self._find_tenant())
        if self._selection and self._selection.model:
            return set(self._catalog.select(self._request.target).roots)
        return set(self._usage_by_model.roots(self.notice.model_id or None))


class Evictor:
    """Carries out requests to evict: tells the workers, removes the records, and has the files scrubbed."""

    def __init__(
        self,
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
        log: EvictionLog,
        scrubber: Scrubber,
        store_cuts: Callable[[Sequence[Cut]], None],
        clock: Clock,
    ) -> None:
        self._catalog, self._tiers, self._shared, self._ssd_manager = catalog, tiers, shared, ssd_manager
        self._disk_thread, self._prefetcher, self._flusher = disk_thread, prefetcher, flusher
        self._usage_by_model, self._guards, self._pins, self._misses = usage_by_model, guards, pins, misses
        self._log, self._scrubber, self._store_cuts, self._clock = log, scrubber, store_cuts, clock
        self._remover = Remover(tiers, shared, usage_by_model, guards, pins)
        self._one_prompt_at_a_time = threading.Lock()
        """The plan for a prompt counts on the rows that stay, which another's eviction could be removing."""

    def _resolve(self, request: pb.EvictRequest) -> tuple[_Subject, int]:
        """Returns what a request names, and the stamp after which a use keeps a record from counting as idle."""
        _check(request, self._shared is not None)
        if not request.ram_only:
            self._ssd_manager.check_present()
        subject = _Subject(request, self._catalog, self._usage_by_model, self._pins)
        subject.response.has_shared_tier = self._shared is not None
        return subject, self._clock.now() - request.idle_seconds * 10**9

    def preview(self, request: pb.EvictRequest) -> pb.EvictResponse:
        """Counts what `evict` would remove from this machine, and removes nothing."""
        subject, before = self._resolve(request)
        if request.ram_only:
            records: Iterable[Record] = self._in_ram(subject, before)
        elif subject.prompt:
            records = (record for erasure in subject.prompt.plan() for record in erasure.records)
        elif request.idle_seconds:
            records = self._remover.idle(subject.roots(), before)
        else:
            records = self._remover.below(subject.roots())
        count(records, subject.response)
        return subject.response

    def evict(self, request: pb.EvictRequest) -> pb.EvictResponse:
        """Removes what a request names, gives its space back, and returns how much that was."""
        # A task waits for the rebuild after a crash, which may find chains that the old index lacks.
        self._disk_thread.submit_task(lambda: None).result()
        subject, before = self._resolve(request)
        if request.ram_only:
            self._prefetcher.forget_all()
            self._flusher.flush_to_ssd()
            self._disk_thread.call(lambda: self._remover.demote(self._in_ram(subject, before), subject.response))
        else:
            with ExitStack() as stack:
                if self._shared and request.shared:
                    # The bucket first: if it is away, nothing has changed and the call can simply be repeated.
                    stack.enter_context(self._shared.paused())
                    subject.response.shared_objects = self._delete_from_bucket(self._shared, subject)
                self._erase(request, subject, before)
        self._tiers.ram.fit(idle_seconds=0)
        if not subject.prompt:
            memory.trim_heap()
        return subject.response

    def _in_ram(self, subject: _Subject, before: int) -> list[Record]:
        if subject.prompt is None:
            return self._remover.idle_in_ram(subject.roots(), before)
        records = (each for prompt in subject.prompt.selection.prompts() for each in subject.prompt.own_records(prompt))
        return [record for record in records if self._tiers.ram.entry(record.key)]

    # ---- Erasing ----

    def _erase(self, request: pb.EvictRequest, subject: _Subject, before: int) -> None:
        is_whole = not (subject.prompt or request.idle_seconds)
        with self._announcing() as announce:
            if subject.prompt:
                with self._one_prompt_at_a_time:
                    self._remove_prompt(subject.prompt, subject.response, announce)
            else:
                announce(subject.notice)
                self._scrubber.save_log()
                self._disk_thread.submit_job(self._remove_chains(request, subject, before)).result()
        if subject.response.records or not request.idle_seconds:
            self._misses.forget_text(subject.notice.model_id or None)
        self._disk_thread.submit_job(self._clean_up(is_whole, gives_space_back=not subject.prompt)).result()
        if request.everything and is_whole:
            self._disk_thread.call(self._ssd_manager.empty_closed_store)
        elif self._ssd_manager.has_closed_store():
            raise Unavailable(
                "it has left RAM, but the SSD tier is off and its folder holds an earlier store; "
                "start the daemon with a disk budget and evict again, or evict everything"
            )

    @contextmanager
    def _announcing(self) -> Iterator[Callable[[pb.Eviction], None]]:
        """Yields a function that tells the workers of an eviction, which lasts until the body ends."""
        ids: list[int] = []
        try:
            yield lambda notice: ids.append(self._log.begin(notice))
        finally:
            self._log.end(ids)

    def _remove_chains(self, request: pb.EvictRequest, subject: _Subject, before: int) -> Job[None]:
        if request.idle_seconds:
            yield from self._remover.remove_idle(subject.roots(), before, subject.response)
            return
        roots = subject.roots()
        if self._shared:
            for folder in subject.folders:
                self._shared.hide_folder(folder)
        if request.everything:
            self._remover.wipe(subject.response)
        else:
            yield from self._remover.remove_chains(roots, subject.response)

    def _clean_up(self, is_whole: bool, gives_space_back: bool) -> Job[None]:
        try:
            yield from self._scrubber.scrub()
        finally:
            if self._shared:
                self._shared.save_evictions()
        self._pins.save()
        if is_whole:
            self._ssd_manager.forget_ghosts()
        if ssd := self._tiers.ssd:
            if gives_space_back:  # Where the file system has holes, the scrub has done most of that.
                yield from ssd.give_back()
            ssd.keep_reserve()  # Last, since on a full file system the notes above need its space.

    # ---- One prompt ----

    def _remove_prompt(
        self, subject: PromptEviction, response: pb.EvictResponse, announce: Callable[[pb.Eviction], None]
    ) -> None:
        """Removes a prompt. One that is put meanwhile keeps what the two share, once it is known how much that is."""
        spared: list[Record] = []
        for attempt in itertools.count():
            with self._guards.watching() as puts:
                # Writing one of its blocks removes the shorter ones along it, which the plan may count on keeping.
                self._disk_thread.await_writes()
                with self._log.steady():  # No worker adds to the prompt between the plan and the news of it.
                    erasures = subject.plan(spared)
                    announce(_notice_of_prompt(subject.selection, erasures))
                self._scrubber.save_log()
                self._store_cuts([cut for erasure in erasures for cut in erasure.cuts])
                records = [record for erasure in erasures for record in erasure.records]
                subject.release_pins(records)
                respected = puts if attempt < _ATTEMPTS_THAT_SPARE_PUTS else ()
                job = self._remover.remove_unguarded(records, respected, response)
                spared = self._disk_thread.submit_job(job).result()
            if not spared:
                return
            self._guards.await_end([put for put in puts if any(map(put.covers, spared))], _SECONDS_FOR_A_PUT)

    # ---- The bucket ----

    def _delete_from_bucket(self, shared: SharedTier, subject: _Subject) -> int:
        """Deletes the subject from the bucket, and returns the number of objects. Raises Unavailable."""
        if subject.prompt is None:
            return sum(map(shared.delete_folder, subject.folders))
        (folder,), selection = subject.folders, subject.prompt.selection
        remote = shared.explore(folder)
        chains = selection.chains() if selection.model is None else chains_of(remote.tree, selection.model)
        records = []
        for chain in list(chains):
            remote.add_blocks(chain, selection.tokens)
            records += subject.prompt.own_records(Prompt(remote.tree, chain, selection.tokens))
        return shared.delete_records(folder, remote.tree, records)


def _notice_of_prompt(selection: Selection, erasures: Sequence[Erasure]) -> pb.Eviction:
    """Returns what tells workers to drop the prompt, and any conversation that has a token which goes with it."""
    prefixes = {each for erasure in erasures for each in erasure.prefixes()} if erasures else {selection.tokens}
    return pb.Eviction(scope=selection.scope, prefixes=[exactly(selection.tokens), *map(prefix_of, prefixes)])
