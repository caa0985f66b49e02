"""The store as the daemon sees it: its verbs, and its life from start to stop."""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvstore.admin import catalog, checking
from kvstore.admin.eviction import Eviction
from kvstore.engine.activity import Activity
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.transfers import Interrupted, Reading, Window, Writing
from kvstore.engine.writer import Writer
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import Chain, Kind, Record
from kvstore.matching.planner import Plan, Question, Search
from kvstore.matching.prompt import Prompt, Use
from kvstore.ram import memory
from kvstore.ram.arena import Slot
from kvstore.ram.pressure import PressureGovernor
from kvstore.ram.tier import RamTier
from kvstore.retention.pins import Pins
from kvstore.shared.discovery import Discovery
from kvstore.shared.tier import SharedTier
from kvstore.ssd.directory import Directory
from kvstore.ssd.space import Space, default_budget_bytes
from kvstore.ssd.tier import SsdTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import GIB, MIB, MIN_BUDGET_BYTES, MIN_DISK_BUDGET_BYTES
from kvstore.wire.text import format_size

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_MAX_PLANS = 16
# A round trip to the bucket takes longer than computing this few tokens.
_TOKENS_NOT_WORTH_FETCHING = 16


@dataclass(frozen=True)
class Config:
    directory: Path
    budget_bytes: int | None = None
    disk_budget_bytes: int | None = None
    daily_write_bytes: int | None = None
    shared_url: str | None = None


def _affordable(budget_bytes: int | None) -> int:
    total = memory.total_bytes()
    if budget_bytes is None:
        return total // 4
    if budget_bytes < MIN_BUDGET_BYTES:
        raise InvalidInput(f"a budget of {format_size(budget_bytes)} is too small; did you leave out the unit?")
    spare = max(total * 3 // 4, total - 16 * GIB) // MIB * MIB
    if budget_bytes > spare:
        log.warning(
            "the budget of %s is more than this machine can spare; lowered to %s",
            format_size(budget_bytes),
            format_size(spare),
        )
    return min(budget_bytes, spare)


def _check_disk_budget(num_bytes: int | None) -> None:
    if num_bytes and num_bytes < MIN_DISK_BUDGET_BYTES:
        raise InvalidInput(f"a disk budget of {format_size(num_bytes)} is too small; give 4M or more, or 0")


def _tip_keys(uses: list[Use]) -> list[bytes]:
    """The records whose last use the index cannot infer from their children's."""
    rows = [use.record for use in uses if use.record.kind <= Kind.BLOCK]
    return [rows[-1].key, *(use.record.key for use in uses if use.record.kind > Kind.BLOCK)]


class Store:
    def __init__(self, config: Config, under_pressure: Callable[[], bool] = memory.under_pressure) -> None:
        _check_disk_budget(config.disk_budget_bytes)
        self._config = config
        self.ram = RamTier(_affordable(config.budget_bytes))
        self.tiers = LocalTiers(self.ram)
        self.ram.pinned = self._pins = Pins()
        self.ram.can_drop_unwritten = True
        self.activity = Activity()
        self.writer = Writer(self.tiers, self._pins)
        # More threads than cores, since each waits for the disk part of the time.
        self._loaders = ThreadPoolExecutor(min(6 + (os.cpu_count() or 1), 14), "kvstore-load")
        self._shared = SharedTier(config.shared_url, self.tiers, self._loaders) if config.shared_url else None
        if config.disk_budget_bytes != 0:
            self._open_ssd(config.disk_budget_bytes)
        self._governor = PressureGovernor(self.ram, under_pressure)
        self._stopping = threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="kvstore-tick", daemon=True)
        self._ticker.start()
        self.writer.start()
        self.writer.submit(self._fit_disk)

    def _open_ssd(self, budget_bytes: int | None) -> None:
        directory = Directory(self._config.directory)
        ssd = SsdTier(directory)
        space = Space(ssd, budget_bytes or default_budget_bytes(ssd), self._config.daily_write_bytes)
        space.pinned = self._pins
        if ssd.index is None:
            try:
                ssd.rebuild_index()  # Before the first request, which would otherwise miss.
            except OSError as error:
                log.warning("cannot write an index yet: %s", error)
        self._pins.attach(directory)
        self.tiers.attach(ssd)
        self.writer.space, self.ram.can_drop_unwritten = space, False
        if self._shared:
            self._shared.attach(directory)

    def _fit_disk(self) -> None:
        if space := self.writer.space:
            space.make_room(0, before=2**63)

    def _tick(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            try:
                self._governor.tick()
                self._pins.expire(self._pin_limit_bytes)
            except OSError as error:
                log.warning("housekeeping failed: %s", error)

    def close(self) -> None:
        """Flushes, and marks the directory as sound for the next start."""
        self.flush()
        if self._shared:
            self._shared.close()
        self._stopping.set()
        self._ticker.join()
        self._loaders.shutdown(cancel_futures=True)
        if self.writer.stop() and (ssd := self.tiers.ssd):
            ssd.close()
            ssd.directory.close()

    # ---- Get, Lookup and Put ----

    @contextmanager
    def _working_on(self, tokens: bytes) -> Iterator[None]:
        held = 4 * len(tokens)  # The message, its copies, and the records made from it.
        self.ram.charge(held)
        try:
            if self.ram.arena.mapped_bytes > self.ram.limit_bytes and held > MIB:
                self.ram.fit()
            with self.writer.yielding():
                yield
        finally:
            self.ram.charge(-held)

    def _search(self, question: Question) -> tuple[Search, Discovery | None]:
        search = Search(self.tiers.tree(), question)
        lacking = question.max_length - search.length
        worth_asking = self._shared and lacking > (_TOKENS_NOT_WORTH_FETCHING if search.length else 0)
        if self._shared and worth_asking and (remote := self._shared.discover(question)):
            wider = Search(self.tiers.tree(remote), question)
            if wider.length > search.length or not search.length:
                return wider, remote
        return search, None

    def lookup(self, query: pb.Query) -> pb.LookupResponse:
        question = Question(query)
        with self._working_on(question.tokens):
            return self._search(question)[0].lookup()

    def get(self, query: pb.Query) -> Generator["Plan | Window | pb.Tier", None, None]:
        """Yields a plan and its windows; a shorter plan if part of it fails; and last, the tier."""
        started, question = time.monotonic(), Question(query)
        with self._working_on(question.tokens):
            search, remote = self._search(question)
            failed: list[bytes] = []
            reason = None
            while True:
                plan = search.plan()
                plan.reason = reason or plan.reason
                # What comes from the bucket is kept only below its blocks, so those are fetched in any case.
                plan.without_rows = plan.length in question.held and remote is None
                yield plan
                reading = Reading(self.tiers, plan.to_send, self._loaders, remote)
                try:
                    yield from reading.windows()
                    break
                except Interrupted as stop:
                    if stop.busy or stop.record.key in failed or len(failed) >= _MAX_PLANS:
                        cut = stop.record.end - 1 if stop.record.kind == Kind.CHECKPOINT else stop.record.start
                        question.max_length = cut if len(failed) < _MAX_PLANS else 0
                        text = f"what is stored past token {cut} could not be read in time, or does not fit the RAM"
                        reason = pb.Reason(kind=pb.Reason.BUSY, text=text)
                    failed.append(stop.record.key)
                    search = Search(self.tiers.tree(*[remote] if remote else []), question)
        tier = reading.tier if plan.length else pb.TIER_NONE
        if plan.without_rows:
            self.ram.touch([use.record.key for use in plan.uses])
        if plan.chain:
            self.writer.note_use(_tip_keys(plan.uses), plan.chain.root.key)
        self.activity.note_get(question, plan, tier, time.monotonic() - started)
        yield tier

    def put(
        self, start: pb.PutStart, leased: bool, free: Callable[[Slot], None]
    ) -> Generator[pb.Wanted | Window | pb.PutResult, None, None]:
        """Yields what is wanted, windows to fill, and the result. Slots left unfilled go to `free`."""
        check_model(start.model)
        tokens = start.tokens
        length = check_tokens(tokens)
        if not length:
            raise InvalidInput("there are no tokens to put")
        chain = Chain.new(start.model, start.layout)
        with self._working_on(tokens):
            prompt = Prompt(self.tiers.tree(), chain, tokens)
            items = prompt.rows_to_store() if start.rows_only else prompt.to_store(start.checkpoint)
            if known := [use for use, stored in items if stored]:
                self.writer.note_use([known[-1].record.key, *(u.record.key for u in known if u.record.track)])
            writing = Writing(self.tiers, items)
            try:
                yield pb.Wanted(parts=writing.wanted, leased=leased)
                with closing(writing.windows(one_by_one=not leased)) as windows:
                    yield from windows
            finally:
                writing.close(self.ram.free if writing.problem else free)
        missing = writing.first_missing
        self.writer.note_use(_tip_keys([use for use, _ in items]))
        known_bytes = sum(u.record.size * (u.end - u.start) // (u.record.end - u.record.start or 1) for u in known)
        self.activity.note_put(writing.received_bytes, known_bytes)
        if self._shared and missing is None and not start.rows_only:
            self._shared.uploads.offer(items[-1][0].record.key)
        stored = length if missing is None else missing.start
        yield pb.PutResult(length=stored, sent_bytes=writing.received_bytes, problem=writing.problem)

    # ---- Housekeeping ----

    def flush(self) -> str:
        """Why not all is durable; empty if it is."""
        problem = self.writer.flush()
        if self._shared and self.writer.space is None:
            problem = ""  # The bucket is the durable tier.
        return (self._shared.uploads.flush() if self._shared else "") or problem

    def evict(self, request: pb.EvictRequest) -> pb.EvictResponse:
        return Eviction(self.tiers, self.writer, self._pins, self._shared, request).run()

    def check(self) -> Iterator[pb.CheckProgress]:
        return checking.check(self.tiers, self.writer)

    def prompts(self, name: str) -> pb.ListResponse:
        return catalog.prompts(self.tiers, name, self._pins)

    @property
    def _pin_limit_bytes(self) -> int:
        disk_budget = self.writer.space.budget_bytes if self.writer.space else 0
        return min(self.ram.budget_bytes, disk_budget or self.ram.budget_bytes) // 2

    def pin(self, request: pb.PinRequest) -> int:
        selection, tree = catalog.Selection(self.tiers, request.target), self.tiers.tree()

        def records() -> Iterator[Record]:
            for chain in selection.chains:
                prompt = Prompt(tree, chain, selection.tokens)
                if not selection.tokens:
                    yield from tree.descendants(chain.root)
                # A get of these very tokens stops one short, which may be at an earlier checkpoint.
                for length in {prompt.longest(1, prompt.length), prompt.longest(1, prompt.length - 1)} - {0}:
                    yield from (use.record for use in prompt.uses(length)[0])

        if not request.seconds:
            roots = [] if selection.tokens else [chain.root.key for chain in selection.chains]
            return self._pins.release([selection.pin_name, *roots])
        if next(records(), None) is None:
            return 0
        return self._pins.pin(selection.pin_name, records(), request.seconds, self._pin_limit_bytes)

    def resize(self, budget_bytes: int | None, disk_budget_bytes: int | None) -> pb.ResizeResponse:
        _check_disk_budget(disk_budget_bytes)
        if budget_bytes is not None:
            self.ram.budget_bytes = _affordable(budget_bytes)

        def apply() -> None:
            if self.writer.space and disk_budget_bytes is not None:
                self.writer.space.budget_bytes = disk_budget_bytes
            elif disk_budget_bytes:
                self._open_ssd(disk_budget_bytes)
            self._pins.expire(self._pin_limit_bytes)
            self._fit_disk()

        self.writer.call(apply)
        self.ram.fit()
        space = self.writer.space
        return pb.ResizeResponse(
            budget_bytes=self.ram.budget_bytes, disk_budget_bytes=space.budget_bytes if space else 0
        )

    def stats(self) -> pb.StatsResponse:
        stats, ram = self.activity.report(self._shared is not None), self.ram
        stats.ram.used_bytes, stats.ram.budget_bytes = ram.arena.used_bytes, ram.budget_bytes
        stats.ram.records, stats.ram.evictions = len(ram), ram.evictions
        if ram.pressure_cap_bytes is not None:
            stats.ram.problem = f"held to {format_size(ram.allowed_bytes)} by memory pressure"
        stats.pinned_bytes = self._pins.pinned_bytes
        if (ssd := self.tiers.ssd) and (space := self.writer.space):
            stats.ssd.used_bytes, stats.ssd.budget_bytes = ssd.directory.allocated_bytes(), space.budget_bytes
            stats.ssd.records = sum(totals.records for totals in ssd.live.values())
            stats.ssd.evictions, stats.ssd.problem = ssd.counters.evictions, self.writer.problem
            stats.bytes_written, stats.bytes_written_today = ssd.counters.bytes_written, ssd.bytes_today
            stats.bytes_saved_by_compression = ssd.counters.bytes_saved_by_compression
            stats.unwritten_bytes, stats.damaged = ram.unwritten_bytes, ssd.counters.damaged
        if self._shared:
            self._shared.report(stats)
        stats.models.extend(catalog.models(self.tiers, self.writer.unsaved_hits()))
        return stats
