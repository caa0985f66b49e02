"""Put."""

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from kvstore.engine.active_requests import ActiveRequests
from kvstore.engine.activity import Activity
from kvstore.engine.deferred_state import DeferredState
from kvstore.engine.disk_thread import DiskThread
from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.pruner import Pruner
from kvstore.engine.receiver import Incomplete, RecordReceiver
from kvstore.engine.recency import Recency
from kvstore.engine.role_changes import RoleChanges
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.steps import Heartbeat, Transfer
from kvstore.engine.tagging import Tagger
from kvstore.engine.tiers import LocalTiers
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.priority import Priority
from kvstore.format.records import Chain, Kind
from kvstore.matching.ghosts import Ghosts
from kvstore.matching.prompt import Prompt, Use
from kvstore.ram.arena import Slot
from kvstore.retention import rules
from kvstore.retention.put_guards import PutGuard, PutGuards
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

PutStep = pb.Wanted | Transfer | Heartbeat | pb.PutResult

_STALE = "an eviction came in between"


def _used_bytes(use: Use) -> int:
    rows = use.record.end - use.record.start
    return use.record.size * (use.end - use.start) // rows if rows else 0


class Putter:
    """Takes in puts: asks for what the tiers lack, publishes it in RAM, and hands it on to be written."""

    def __init__(
        self,
        *,
        tiers: LocalTiers,
        ghosts: Ghosts,
        recency: Recency,
        guards: PutGuards,
        evictions: EvictionLog,
        role_changes: RoleChanges,
        deferred_state: DeferredState,
        pruner: Pruner,
        disk_thread: DiskThread,
        ssd_writer: SsdWriter,
        requests: ActiveRequests,
        registry: ModelRegistry,
        activity: Activity,
        upload: Callable[[bytes], None],
    ) -> None:
        self._tiers = tiers
        self._ghosts = ghosts
        self._recency = recency
        self._guards = guards
        self._evictions = evictions
        self._role_changes = role_changes
        self._deferred_state = deferred_state
        self._pruner = pruner
        self._disk_thread = disk_thread
        self._ssd_writer = ssd_writer
        self._requests = requests
        self._registry = registry
        self._activity = activity
        self._upload = upload
        self._tagger = Tagger()

    @contextmanager
    def _guarding(self, prompt: Prompt, start: pb.PutStart) -> Iterator[None]:
        guard = PutGuard(prompt)
        self._guards.take(guard)
        with ExitStack() as on_error:
            on_error.callback(self._guards.release, guard)
            yield
            if not start.rows_only:
                self._role_changes.end_put(guard, prompt.checkpoint_key(prompt.length), start.checkpoint.role)
                on_error.pop_all()

    @contextmanager
    def _while_current(self, version: bytes) -> Iterator[None]:
        """Raises Incomplete if there is an eviction that the put's worker has not heard of, and holds off the next."""
        if not version:
            yield
            return
        with self._evictions.steady() as current:
            if version != current:
                raise Incomplete(_STALE)
            yield

    def _what_is_stored(self, prompt: Prompt, rows_only: bool) -> int:
        """Returns the length that is stored after a put that may have been cut short, and uploads that much."""
        stored = Prompt(self._tiers.tree(), prompt.chain, prompt.tokens)
        if rows_only:
            return stored.matched
        length = stored.longest(1, stored.length)
        if 0 < length < stored.length:
            records = (use.record for use in stored.uses(length)[0] if use.record.kind != Kind.WINDOW)
            self._upload([*records][-1].key)
        return length

    @contextmanager
    def _deferring(self, uses: Sequence[Use], key: bytes) -> Iterator[None]:
        """Defers an automatic checkpoint's windows and state: those that are stored before the put, and all after."""
        keys = [*(use.record.key for use in uses if use.record.kind == Kind.WINDOW), key]
        self._deferred_state.keep(keys)
        try:
            yield
        finally:
            if self._tiers.tree().find(key):
                self._deferred_state.keep(keys)
            else:
                self._deferred_state.release(key)

    def put(
        self, start: pb.PutStart, leased: bool, free: Callable[[Slot], None], on_uses: Callable[[Sequence[Use]], None]
    ) -> Generator[PutStep, None, None]:
        """Yields what is wanted, transfers to fill, and the result. Slots that a broken put leaves go to `free`.

        `on_uses` is told which records make up the prompt, before any of them arrives.
        """
        check_model(start.model)
        length = check_tokens(start.tokens)
        if not length:
            raise InvalidInput("there are no tokens to put")
        if start.evictions_version not in (b"", self._evictions.version):
            yield pb.PutResult(problem=_STALE, is_stale=True)
            return
        self._registry.note_model(start.model)
        chain, tiers, role = Chain.new(start.model, start.layout), self._tiers, start.checkpoint.role
        prompt = Prompt(tiers.tree(), chain, start.tokens)
        key = prompt.checkpoint_key(length)
        defers_state = not start.rows_only and rules.is_automatic(role) and chain.geometry.has_state
        problem, removals = None, tiers.ram.removals
        with self._requests.serving(), self._guarding(prompt, start), ExitStack() as stack:
            items = prompt.rows_to_store() if start.rows_only else prompt.to_store(start.checkpoint)
            uses = [item.use for item in items]
            on_uses(uses)
            known = [item.use for item in items if item.is_stored]
            lacking = [item.use.record for item in items if not item.is_stored]
            new = stack.enter_context(self._tagger.tagging(prompt, start, lacking))
            # What is computed again after an eviction has shown that it is reused.
            is_back = any(record.kind == Kind.BLOCK and record.key in self._ghosts for record in new)
            priority = Priority.REUSED if is_back and not start.is_ahead else Priority.ONCE
            last_uses = self._recency.touch(uses, priority)
            if defers_state:
                stack.enter_context(self._deferring(uses, key))
                if role == pb.Checkpoint.REPLY:  # Nothing else shows that a reply was regenerated word for word.
                    tiers.ram.renew(key, last_uses[key].stamp)
            if known:
                self._recency.note_use(known, priority)
            # The SSD may lack rows that RAM has, and an automatic save may have deferred the state.
            rows = [use.record.key for use in known if use.record.kind <= Kind.BLOCK] if tiers.ssd else []
            state = [] if defers_state else [use.record.key for use in known if use.record.kind > Kind.BLOCK]
            tiers.ram.queue.requeue([*rows, *state])
            yield pb.Wanted(
                parts=[item.use.part() for item in items if not item.is_stored and item.use.record.size], leased=leased
            )
            if not leased:  # A stream may have waited long for its turn, and must not count as old.
                last_uses = self._recency.touch(uses, priority)
            publishing = functools.partial(self._while_current, start.evictions_version)
            receiver = RecordReceiver(
                tiers, self._disk_thread, self._ssd_writer, new, last_uses, defers_state, publishing
            )
            try:
                with closing(receiver.steps(one_by_one=not leased)) as steps:
                    yield from steps
            except Incomplete as error:
                problem, free = str(error), tiers.ram.free
            finally:
                receiver.close(free)
        self._recency.note_use(uses, priority)
        self._activity.note_put(receiver.received_bytes, sum(map(_used_bytes, known)))
        if problem or tiers.ram.removals != removals:
            length = self._what_is_stored(prompt, start.rows_only)
            if length < prompt.length and prompt.length >= start.layout.min_length:
                problem = problem or "part of it was evicted while it was being stored"
            elif not problem:
                length = prompt.length
        if not (problem or start.rows_only):
            if not start.is_ahead:  # A prediction supersedes nothing.
                self._pruner.note_checkpoint(key)
            self._disk_thread.wake()
            if not defers_state:
                self._upload(key)
        yield pb.PutResult(
            length=length, sent_bytes=receiver.received_bytes, problem=problem, is_stale=problem == _STALE
        )
