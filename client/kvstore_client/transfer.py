"""The client's half of a Get and of a Put."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from kvstore.errors import Damage, Unavailable
from kvstore.limits import CHUNK_BYTES
from kvstore.pieces import serialize_piece
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.assembly import Assembly
from kvstore_client.client import Client
from kvstore_client.connection import Exchange
from kvstore_client.copying import Stretch, Tracks, check_parts, copy, leased_stretches
from kvstore_client.snapshot import Snapshot


class Unusable(Damage):
    """What was delivered for a length cannot be trusted."""

    def __init__(self, length: int, cause: Damage) -> None:
        super().__init__(f"what was stored at token {length} is damaged: {cause}")
        self.length = length


def _next_step(exchange: Exchange, num_bytes: int) -> tuple[str, Any]:
    while (response := exchange.receive(num_bytes)) is not None:
        if step := response.WhichOneof("step"):
            return step, getattr(response, step)
    raise Unavailable("it ended the call early")


def restore(client: Client, query: pb.Query, num_tokens: int, like: Any) -> tuple[pb.Plan, Any, int]:
    """The plan that was delivered, its cache, and the tier. Raises Unavailable or Unusable."""
    with client.connection.exchange("Get", client.shared_memory) as (exchange, mappings):
        request = pb.GetRequest()
        request.start.query.CopyFrom(query)
        request.start.session = mappings.id if mappings else b""
        request.start.misses_while_away = missed = client.unreported_misses
        exchange.send([request])
        step, plan = _next_step(exchange, len(query.tokens))
        client.unreported_misses = max(client.unreported_misses - missed, 0)
        value = plan
        try:
            while step != "done":
                if step == "plan":
                    plan = value
                    assembly = Assembly(plan, num_tokens - plan.length, like)
                    awaited = sum(part.size for part in assembly.parts)
                elif step == "lease" and mappings:
                    stretches = leased_stretches(assembly.tracks, assembly.parts, value, mappings.segment)
                    copy(assembly.tracks, stretches, into_cache=True)
                    exchange.send([pb.GetRequest(copied=True)])
                    awaited -= sum(stretch.data.size for stretch in stretches)
                else:
                    data = np.frombuffer(value.data, np.uint8)
                    if xxhash.xxh3_64_intdigest(data.data) != value.xxh3:
                        raise Damage("a piece fails its checksum")
                    stretch = Stretch.of(assembly.parts[value.part], value.offset, data)
                    copy(assembly.tracks, [stretch], into_cache=True)
                    awaited -= len(data)
                step, value = _next_step(exchange, CHUNK_BYTES)
            if awaited:
                raise Damage("bytes are missing")
            return plan, assembly.finish() if plan.length else None, value
        except Damage as error:
            raise Unusable(plan.length, error) from error


def _pieces(tracks: Tracks, parts: Sequence[pb.Part]) -> Iterator[bytes]:
    buffer = np.empty(CHUNK_BYTES, np.uint8)
    for index, part in enumerate(parts):
        for offset in range(0, part.size, CHUNK_BYTES):
            data = buffer[: part.size - offset]
            copy(tracks, [Stretch.of(part, offset, data)], into_cache=False)
            yield serialize_piece(pb.PutRequest, index, offset, data.data)


def save(client: Client, model: pb.Model, tokens: bytes, snapshot: Snapshot) -> pb.PutResult:
    """Raises Unavailable, or InvalidInput for what the daemon refuses."""
    with client.connection.exchange("Put", client.shared_memory) as (exchange, mappings):
        session = mappings.id if mappings else b""
        start = pb.PutStart(
            model=model,
            tokens=tokens,
            layout=snapshot.layout,
            checkpoint=snapshot.checkpoint,
            session=session,
        )
        exchange.send([pb.PutRequest(start=start)])
        _, wanted = _next_step(exchange, len(tokens))
        parts = list(wanted.parts)
        check_parts(snapshot.tracks, parts, complete=False)
        in_flight = 0
        if not wanted.leased:
            exchange.send(_pieces(snapshot.tracks, parts))
            in_flight = max((part.size for part in parts), default=0)
        while (found := _next_step(exchange, in_flight))[0] == "lease" and mappings:
            stretches = leased_stretches(snapshot.tracks, parts, found[1], mappings.segment)
            copy(snapshot.tracks, stretches, into_cache=False)
            exchange.send([pb.PutRequest(copied=True)])
        result: pb.PutResult = found[1]
        return result
