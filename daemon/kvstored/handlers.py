"""Turns functions into gRPC handlers, with their errors as status codes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvstore.wire.errors import Exhausted, InvalidInput, KVStoreError, Unavailable
from kvstore.wire.pieces import serialize

_CODES: dict[type, grpc.StatusCode] = {
    InvalidInput: grpc.StatusCode.INVALID_ARGUMENT,
    Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: grpc.StatusCode.FAILED_PRECONDITION,
}


@contextmanager
def _reporting(context: Any) -> Iterator[None]:
    try:
        yield
    except (KVStoreError, OSError) as error:
        context.abort(_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error))


def _parse(message_type: Any, wire: bytes) -> Any:
    """Parses a request, or raises InvalidInput. gRPC would report the sender's mistake as an internal error."""
    try:
        return message_type.FromString(wire)
    except DecodeError:
        raise InvalidInput(f"the request is not a well-formed {message_type.__name__}") from None


def unary(message_type: Any, answer: Callable[[Any], Any]) -> Any:
    """Returns a handler that parses one request, calls `answer`, and turns its errors into status codes."""

    def handle(wire: bytes, context: Any) -> Any:
        with _reporting(context):
            return answer(_parse(message_type, wire)).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


def streaming(message_type: Any, answer: Callable[[Iterator[Any], Any], Any]) -> Any:
    """Returns a handler like `unary`'s for a stream. `answer` is a generator, and is closed when the call ends."""

    def handle(wires: Iterator[bytes], context: Any) -> Iterator[bytes]:
        requests = map(functools.partial(_parse, message_type), wires)
        with _reporting(context), closing(answer(requests, context)) as responses:
            yield from map(serialize, responses)

    return grpc.stream_stream_rpc_method_handler(handle)
