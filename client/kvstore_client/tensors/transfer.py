"""The client's half of a Get and of a Put."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, KVStoreError, Unavailable
from kvstore.wire.limits import CHUNK_BYTES
from kvstore.wire.pieces import serialize_piece
from kvstore_client.tensors.assembly import CacheAssembler
from kvstore_client.tensors.copying import Stretch, Tracks, check_parts, copy, leased_stretches
from kvstore_client.tensors.from_files import may_read_files, read_files
from kvstore_client.tensors.snapshot import Snapshot
from kvstore_client.transport.connection import this_worker
from kvstore_client.transport.link import Link
from kvstore_client.transport.live_ids import LiveId
from kvstore_client.transport.streams import BidiStream, Response


class Unusable(Damage):
    """Signals that what was delivered for `length` tokens cannot be trusted."""

    def __init__(self, length: int, cause: Damage) -> None:
        super().__init__(f"what was stored at token {length} is damaged: {cause}")
        self.length = length


class RowsMissing(KVStoreError):
    """Signals that the daemon lacks rows before those of a snapshot. It has the first `length`."""

    def __init__(self, length: int) -> None:
        super().__init__(f"the daemon no longer has the rows from token {length} on")
        self.length = length


class RestoreResult(NamedTuple):
    """Holds what a Get gave: its plan, the cache, and the tier that served it."""

    plan: pb.Plan
    cache: Any
    """None on a miss."""
    tier: "pb.Tier"


def _next_response(exchange: BidiStream[Response], num_bytes: int) -> Response:
    """Skips the responses that only say that the daemon is still working."""
    while (response := exchange.receive(num_bytes)) is not None:
        if response.WhichOneof("step"):
            return response
    raise Unavailable("it ended the call early")


def _stretch_of(piece: pb.Piece, parts: Sequence[pb.Part]) -> Stretch:
    data = np.frombuffer(piece.data, np.uint8)
    if xxhash.xxh3_64_intdigest(data.data) != piece.xxh3:
        raise Damage("a piece fails its checksum")
    return Stretch.of(parts[piece.part], piece.offset, data)


def restore(
    link: Link, query: pb.Query, room_after: Callable[[int], int], like: Any, live_id: LiveId | None
) -> RestoreResult:
    """Runs a Get, and builds a cache from the bytes that the daemon delivers.

    `room_after` gives the spare rows for a hit of some length. Raises Unavailable or Unusable.
    """
    with link.get() as exchange:
        mappings, missed = exchange.mappings, link.unreported_misses
        start = pb.GetStart(
            query=query,
            session=mappings.id if mappings else b"",
            misses_while_away=missed,
            reads_files=may_read_files(),
            worker=this_worker(),
            live_id=live_id.use_in(mappings) if live_id else 0,
        )
        exchange.send([pb.GetRequest(start=start)])
        response = _next_response(exchange, len(query.tokens))
        link.unreported_misses = max(link.unreported_misses - missed, 0)
        earlier: CacheAssembler | None = None
        try:
            while not response.HasField("done"):
                if response.HasField("plan"):
                    if earlier:  # A record of its plan has gone. Its buffers go before the next plan's are made.
                        earlier.discard()
                    plan = response.plan
                    assembly = earlier = CacheAssembler(plan, room_after(plan.length), like)
                    awaited = sum(part.size for part in assembly.parts)
                elif response.HasField("lease") and mappings:
                    stretches = leased_stretches(assembly.tracks, assembly.parts, response.lease, mappings.segment)
                    copy(assembly.tracks, stretches, into_cache=True)
                    exchange.send([pb.GetRequest(copied=True)])
                    awaited -= sum(stretch.data.size for stretch in stretches)
                elif response.HasField("files") and mappings:
                    was_read = read_files(assembly.tracks, assembly.parts, response.files, mappings.take_file)
                    exchange.send([pb.GetRequest(copied=was_read)])
                    if was_read:
                        awaited -= sum(assembly.parts[each.part].size for each in response.files.parts)
                else:
                    stretch = _stretch_of(response.piece, assembly.parts)
                    copy(assembly.tracks, [stretch], into_cache=True)
                    awaited -= stretch.data.size
                response = _next_response(exchange, CHUNK_BYTES)
            if awaited:
                raise Damage("bytes are missing")
            return RestoreResult(plan, assembly.finish() if plan.length else None, response.done)
        except Damage as error:
            raise Unusable(plan.length, error) from error


def _pieces(tracks: Tracks, parts: Sequence[pb.Part]) -> Iterator[bytes]:
    buffer = np.empty(CHUNK_BYTES, np.uint8)
    for index, part in enumerate(parts):
        for offset in range(0, part.size, CHUNK_BYTES):
            data = buffer[: part.size - offset]
            copy(tracks, [Stretch.of(part, offset, data)], into_cache=False)
            yield serialize_piece(pb.PutRequest, index, offset, data.data)


def save(link: Link, start: pb.PutStart, snapshot: Snapshot, live_id: LiveId | None = None) -> pb.PutResult:
    """Runs a Put, sending the parts of the snapshot that the daemon asks for, and returns its result.

    `start` says whose tokens they are, and this fills in the rest. Raises Unavailable, RowsMissing, or InvalidInput for
    what the daemon refuses.
    """
    with link.put() as exchange:
        mappings = exchange.mappings
        start.MergeFrom(
            pb.PutStart(
                layout=snapshot.layout,
                checkpoint=None if snapshot.rows_only else snapshot.checkpoint,
                session=mappings.id if mappings else b"",
                rows_only=snapshot.rows_only,
                live_id=live_id.use_in(mappings) if live_id else 0,
            )
        )
        exchange.send([pb.PutRequest(start=start)])
        response = _next_response(exchange, len(start.tokens))
        if response.HasField("result"):
            return response.result
        wanted = response.wanted
        parts = list(wanted.parts)
        for part in parts:
            if part.track == 0 and not part.state and part.start < snapshot.first_row:
                raise RowsMissing(part.start)
        check_parts(snapshot.tracks, parts, complete=False)
        in_flight = 0
        if not wanted.leased:
            exchange.send(_pieces(snapshot.tracks, parts))
            in_flight = max((part.size for part in parts), default=0)
        while (response := _next_response(exchange, in_flight)).HasField("lease") and mappings:
            stretches = leased_stretches(snapshot.tracks, parts, response.lease, mappings.segment)
            copy(snapshot.tracks, stretches, into_cache=False)
            exchange.send([pb.PutRequest(copied=True)])
        return response.result
