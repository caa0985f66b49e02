"""Moves the transfers of a Get or a Put over one call: as leases on shared memory, or as pieces."""

import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, Generic, TypeVar

import numpy as np
import xxhash

from kvstore.engine.activity import Activity
from kvstore.engine.claims import Claims
from kvstore.engine.getting import Getter
from kvstore.engine.putting import Putter
from kvstore.engine.steps import Done, FileTransfer, Heartbeat, PartRange, Transfer
from kvstore.format.payload import Bytes
from kvstore.matching.planner import Plan
from kvstore.matching.prompt import Use
from kvstore.ram.tier import RamTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Exhausted, InvalidInput, Unavailable
from kvstore.wire.limits import CHUNK_BYTES, MAX_PIECE_BYTES, MAX_STREAMS, MIB
from kvstore.wire.pieces import serialize_piece
from kvstore.wire.watchdog import Watchdog
from kvstored.sessions import Session, Sessions

Request = TypeVar("Request", pb.GetRequest, pb.PutRequest)
Response = TypeVar("Response", pb.GetResponse, pb.PutResponse)

# How long a client may take over a step, and the slowest that it may copy.
LEASE_SECONDS = 10.0
_SLOWEST_COPY_BYTES_PER_SECOND = 50 * MIB
_DISK_SLOWER_THAN_MEMORY = 10
_STREAM_WAIT_SECONDS = 10
_FILE_SECONDS = 60  # For each piece of a saved file, which may lie on a disk that has to wake up.
_CLAIM_SECONDS = 900  # Between two reports. The slowest prefill step takes less.


class _Call(Generic[Request]):
    def __init__(self, requests: Iterator[Request], context: Any, watchdog: Watchdog) -> None:
        self._requests: Iterator[Request] = requests
        self._context, self._watchdog = context, watchdog

    def deadline(self, num_bytes: int = 0) -> Any:
        """Returns a context that ends the call, and with it its leases, if the client dawdles."""
        return self._watchdog.limit(LEASE_SECONDS + num_bytes / _SLOWEST_COPY_BYTES_PER_SECOND, self._context.cancel)

    def expect(self, step: str, num_bytes: int = 0) -> Request:
        with self.deadline(num_bytes):
            request = next(self._requests, None)
        if request is None or request.WhichOneof("step") != step:
            got = "the end of the stream" if request is None else repr(request.WhichOneof("step"))
            raise InvalidInput(f"expected {step!r} and got {got}")
        return request


def _lend(call: _Call[Request], transfer: Transfer, session: Session, response: type[Response]) -> Iterator[Response]:
    """Sends a lease on the transfer's memory, and waits until the client has copied it."""
    spans = []
    for part, offset, slot in transfer.ranges:
        for segment, address, size in slot:
            try:
                session.share(segment)
            except OSError:
                raise Unavailable("the shared-memory session has ended") from None
            spans.append(pb.Span(part=part, offset=offset, size=size, segment=segment.number, address=address))
            offset += size
    with call.deadline():
        yield response(lease=pb.Lease(spans=spans))
    call.expect("copied", sum(span.size for span in spans))


def _lend_files(call: _Call[pb.GetRequest], transfer: FileTransfer, session: Session) -> Iterator[pb.GetResponse]:
    try:
        numbers = {each: session.share_file(each) for each in {located.descriptor for located in transfer.located}}
    except OSError:
        raise Unavailable("the shared-memory session has ended") from None
    lease = pb.FileLease()
    for part, (record, descriptor, extents) in enumerate(transfer.located, transfer.first_part):
        stored = lease.parts.add(part=part, key=record.key, file=numbers[descriptor])
        stored.extents.extend(
            pb.FileLease.Extent(offset=offset, size=size, data=data) for offset, size, data in extents
        )
    with call.deadline():
        yield pb.GetResponse(files=lease)
    num_bytes = sum(located.record.size for located in transfer.located)
    transfer.was_read = call.expect("copied", num_bytes * _DISK_SLOWER_THAN_MEMORY).copied


def _as_pieces(call: _Call[pb.GetRequest], transfer: Transfer) -> Iterator[bytes]:
    for part_range in transfer.ranges:
        for index, chunk in enumerate(part_range.chunks()):
            with call.deadline():
                yield serialize_piece(
                    pb.GetResponse, part_range.part, part_range.offset + index * CHUNK_BYTES, chunk.data
                )


def _piece_data(piece: pb.Piece, part: int, offset: int) -> Bytes:
    data = np.frombuffer(piece.data, np.uint8)
    if (piece.part, piece.offset) != (part, offset):
        raise InvalidInput(f"expected part {part} from byte {offset}, and got part {piece.part} from {piece.offset}")
    if not 0 < len(data) <= MAX_PIECE_BYTES:
        raise InvalidInput(f"a piece holds 1 to {MAX_PIECE_BYTES} bytes, and this one {len(data)}")
    if piece.HasField("xxh3") and piece.xxh3 != xxhash.xxh3_64_intdigest(data.data):
        raise InvalidInput(f"a piece of part {part} fails its checksum")
    return data


class _Filler:
    """Copies a put's pieces into its ranges. A piece may reach from one range into the next, but not past its part."""

    def __init__(self, call: _Call[pb.PutRequest], parts: Sequence[pb.Part]) -> None:
        self._call, self._parts = call, parts
        self._rest: Bytes | None = None

    def fill(self, part_range: PartRange) -> None:
        offset = part_range.offset
        for target in part_range.chunks():
            while len(target):
                count = self._copy_some(target, part_range.part, offset)
                target, offset = target[count:], offset + count
        if self._rest is not None and offset == self._parts[part_range.part].size:
            raise InvalidInput(f"part {part_range.part} has {offset} bytes, and {offset + len(self._rest)} were sent")

    def _copy_some(self, target: Bytes, part: int, offset: int) -> int:
        """Copies from the current piece, and returns the number of bytes.

        It lets go of a piece at once, since the next arrives in several copies.
        """
        data = _piece_data(self._call.expect("piece").piece, part, offset) if self._rest is None else self._rest
        count = min(len(target), len(data))
        target[:count] = data[:count]
        self._rest = data[count:] if count < len(data) else None
        return count


class Streams:
    """Handles the calls that stream, and ends those whose clients are too slow."""

    def __init__(
        self,
        *,
        getter: Getter,
        putter: Putter,
        claims: Claims,
        save: Callable[[pb.Target], Generator[pb.FilePiece, None, None]],
        load: Callable[[Iterator[bytes]], Iterator[pb.LoadResponse]],
        ram: RamTier,
        activity: Activity,
        sessions: Sessions,
        note_worker: Callable[[pb.Worker, pb.Model], None],
    ) -> None:
        self._getter, self._putter, self._claims, self._save, self._load = getter, putter, claims, save, load
        self._ram, self._activity, self._sessions, self._note_worker = ram, activity, sessions, note_worker
        self._watchdog = Watchdog()
        self._streams = threading.BoundedSemaphore(MAX_STREAMS)

    def _await_turn(self, stack: ExitStack) -> Iterator[bytes]:
        """Waits until this call may stream, and yields empty messages meanwhile.

        Each stream has a few pieces in the heap, so they take turns.
        """
        for _ in range(_STREAM_WAIT_SECONDS):
            if self._streams.acquire(timeout=1):
                stack.callback(self._streams.release)
                return
            yield b""
        raise Exhausted(f"{MAX_STREAMS} transfers are streaming already")

    def get(self, requests: Iterator[pb.GetRequest], context: Any) -> Generator[pb.GetResponse | bytes, None, None]:
        """Sends a plan and its rows: as leases or files to a client with a session, and as pieces to any other."""
        call = _Call(requests, context, self._watchdog)
        start = call.expect("start").start
        session, live_rows = self._sessions.get(start.session), self._sessions.live_rows
        self._note_worker(start.worker, start.query.model)
        self._activity.note_misses_while_away(start.misses_while_away)
        with ExitStack() as stack:
            has_turn, plan = False, None
            hand_over = live_rows.hand_over if session and start.live_id else None
            steps = self._getter.get(start.query, start.reads_files and session is not None, hand_over)
            for step in stack.enter_context(closing(steps)):
                if isinstance(step, Plan):
                    plan = step
                    if not (session and start.live_id) and not start.query.is_export:
                        live_rows.note_plain_get(plan.uses)
                    if step.length and not session and not has_turn:
                        yield from self._await_turn(stack)
                        has_turn = True
                    with call.deadline():
                        yield pb.GetResponse(plan=step.message())
                elif isinstance(step, Done):
                    if session and start.live_id and plan and plan.length:
                        live_rows.hold(session.worker, start.live_id, plan.uses)
                    yield pb.GetResponse(done=step.tier)
                elif isinstance(step, Heartbeat):
                    yield pb.GetResponse()
                elif isinstance(step, FileTransfer):
                    assert session
                    yield from _lend_files(call, step, session)
                elif session:
                    yield from _lend(call, step, session, pb.GetResponse)
                else:
                    yield from _as_pieces(call, step)

    def put(self, requests: Iterator[pb.PutRequest], context: Any) -> Generator[pb.PutResponse | bytes, None, None]:
        """Asks for the parts that the store lacks, receives them by lease or in pieces, and sends the result."""
        call = _Call(requests, context, self._watchdog)
        start = call.expect("start").start
        session, live_rows = self._sessions.get(start.session), self._sessions.live_rows
        on_uses: Callable[[Sequence[Use]], None] = live_rows.note_plain_put
        if session and start.live_id:
            on_uses = functools.partial(live_rows.hold, session.worker, start.live_id)
        steps = self._putter.put(start, bool(session), session.abandon if session else self._ram.free, on_uses)
        with ExitStack() as stack:
            for step in stack.enter_context(closing(steps)):
                if isinstance(step, pb.Wanted):
                    filler = _Filler(call, step.parts)
                    if step.parts and not session:
                        yield from self._await_turn(stack)
                    with call.deadline():
                        yield pb.PutResponse(wanted=step)
                elif isinstance(step, pb.PutResult):
                    yield pb.PutResponse(result=step)
                elif isinstance(step, Heartbeat):
                    yield pb.PutResponse()
                elif session:
                    yield from _lend(call, step, session, pb.PutResponse)
                else:
                    for part_range in step.ranges:
                        filler.fill(part_range)
                    yield pb.PutResponse()

    def save(self, requests: Iterator[pb.Target], context: Any) -> Generator[pb.FilePiece | bytes, None, None]:
        """Sends the target as the pieces of an archive."""
        with self._watchdog.limit(LEASE_SECONDS, context.cancel):
            target = next(requests, pb.Target())
        with ExitStack() as stack:
            yield from self._await_turn(stack)
            for piece in stack.enter_context(closing(self._save(target))):
                with self._watchdog.limit(_FILE_SECONDS, context.cancel):
                    yield piece

    def load(self, requests: Iterator[pb.FilePiece], context: Any) -> Generator[pb.LoadResponse | bytes, None, None]:
        """Stores the archive that arrives in pieces, and sends what was taken from it."""

        def pieces() -> Iterator[bytes]:
            while True:
                with self._watchdog.limit(_FILE_SECONDS, context.cancel):
                    piece = next(requests, None)
                if piece is None:
                    return
                yield piece.data

        with ExitStack() as stack:
            yield from self._await_turn(stack)
            yield from self._load(pieces())

    def claim(self, requests: Iterator[pb.ClaimRequest], context: Any) -> Generator[pb.ClaimResponse, None, None]:
        """Answers each report on a claim, which ends with the call."""
        with self._watchdog.limit(LEASE_SECONDS, context.cancel):
            request = next(requests, None)
        if request is None:
            return
        with self._claims.open(request) as claim:
            while request is not None:
                with self._watchdog.limit(_CLAIM_SECONDS, context.cancel):
                    yield claim.answer(request)
                    request = next(requests, None)
