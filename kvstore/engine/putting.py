"""Put."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext

from kvstore.engine.parts import Parts
from kvstore.engine.steps import Transfer, Waiting
from kvstore.engine.writing import Incomplete, Writing
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import Chain
from kvstore.matching.prompt import Prompt, Use
from kvstore.ram.arena import Slot
from kvstore.retention import rules
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

PutStep = pb.Wanted | Transfer | Waiting | pb.PutResult


@contextmanager
def _made_permanent(parts: Parts, key: bytes, role: pb.Checkpoint.Role) -> Iterator[None]:
    """An automatic checkpoint may stand where the put ends. It takes the put's role, and is safe meanwhile."""
    tiers = parts.tiers

    def set_role() -> None:
        if (stored := tiers.tree().find(key)) and not stored.lost:
            tiers.ram.restate(stored.with_role(role))
            if tiers.ssd:
                tiers.ssd.set_role(key, role)

    parts.holds.take(key)
    stored = None
    try:
        yield
        stored = tiers.tree().find(key)
    finally:
        if stored and rules.role_after_put(stored.checkpoint().role, role) != stored.checkpoint().role:
            parts.worker.errand(set_role).add_done_callback(lambda _: parts.holds.release(key))
        else:
            parts.holds.release(key)


def _used_bytes(use: Use) -> int:
    rows = use.record.end - use.record.start
    return use.record.size * (use.end - use.start) // rows if rows else 0


def put(parts: Parts, start: pb.PutStart, leased: bool, free: Callable[[Slot], None]) -> Generator[PutStep, None, None]:
    """Yields what is wanted, transfers to fill, and the result. Slots that a broken put leaves go to `free`."""
    check_model(start.model)
    length = check_tokens(start.tokens)
    if not length:
        raise InvalidInput("there are no tokens to put")
    chain, tiers, role = Chain.new(start.model, start.layout), parts.tiers, start.checkpoint.role
    prompt = Prompt(tiers.tree(), chain, start.tokens)
    key = prompt.checkpoint_key(length)
    is_asked_for = not (start.rows_only or rules.is_automatic(role))
    problem = None
    with parts.serving(), _made_permanent(parts, key, role) if is_asked_for else nullcontext():
        items = prompt.rows_to_store() if start.rows_only else prompt.to_store(start.checkpoint)
        uses = [item.use for item in items]
        known = [item.use for item in items if item.is_stored]
        new = [item.use for item in items if not item.is_stored]
        stamps = parts.touch(uses)
        if known:
            parts.note_use(known)
            tiers.ram.requeue(stamps if tiers.ssd else ())  # The SSD may have evicted or refused some of them.
        writing = Writing(tiers, parts.worker, parts.behind, [use.record for use in new], stamps)
        try:
            yield pb.Wanted(parts=[use.part() for use in new if use.record.size], leased=leased)
            with closing(writing.steps(one_by_one=not leased)) as steps:
                yield from steps
        except Incomplete as error:
            problem, free = str(error), tiers.ram.free
        finally:
            writing.close(free)
    parts.note_use(uses)
    parts.activity.note_put(writing.received_bytes, sum(map(_used_bytes, known)))
    if problem:
        stored = Prompt(tiers.tree(), chain, start.tokens)
        length = stored.matched if start.rows_only else stored.longest(1, length)
    elif parts.shared and not start.rows_only:
        parts.shared.offer(key)
    yield pb.PutResult(length=length, sent_bytes=writing.received_bytes, problem=problem)
