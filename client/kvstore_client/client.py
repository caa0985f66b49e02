"""The entry point: one daemon, and the stores of its models."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kvstore.addresses import default_address, parse_address, read_token
from kvstore.errors import InvalidInput, Unavailable
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.connection import Connection
from kvstore_client.saver import Saver

if TYPE_CHECKING:
    from kvstore_client.store import ModelStore

log = logging.getLogger("kvstore_client")


def as_dict(message: Any) -> dict[str, Any]:
    """A message as plain values. Protobuf's own JSON would turn every 64-bit number into text."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif hasattr(value, "items"):
            value = dict(value)
        elif hasattr(value, "append"):
            value = [as_dict(item) if field.message_type else item for item in value]
        elif field.message_type:
            value = as_dict(value)
        result[field.name] = value
    return result


def _path(given: str | os.PathLike[str] | None, variable: str) -> Path | None:
    name = given or os.environ.get(variable)
    return Path(name).expanduser() if name else None


class Client:
    """Connects on first use, and again whenever it must. Threads may share one."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        timeout: float = 3.0,
        shared_memory: bool = True,
    ) -> None:
        if not timeout > 0:
            raise InvalidInput(f"the timeout must be above 0 seconds, not {timeout}")
        self.connection = Connection(
            parse_address(str(address or default_address())),
            token or read_token(_path(token_file, "KVSTORE_TOKEN_FILE")),
            _path(tls_ca, "KVSTORE_TLS_CA"),
            timeout,
        )
        self.shared_memory = shared_memory
        self.saver = Saver()
        self.misses: Counter[str] = Counter()
        """This client's misses, by `Reason.kind`."""
        self.unreported_misses = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finishes the saves that run in the background."""
        self.saver.drain()
        self.connection.close()

    def for_model(
        self,
        model: Any,
        *,
        salt: str | None = None,
        name: str | None = None,
        draft_model: Any = None,
        max_kv_size: int | None = None,
        kv_bits: int | None = None,
        kv_group_size: int = 64,
        quantized_kv_start: int | None = None,
        group: Any = None,
    ) -> "ModelStore":
        """The store of a loaded model. It reads all the weights once; call it again if they change."""
        from kvstore_client.identity import Identity
        from kvstore_client.settings import Settings
        from kvstore_client.store import ModelStore

        settings = Settings(draft_model, max_kv_size, kv_bits, kv_group_size, quantized_kv_start)
        return ModelStore(self, Identity.of_model(model, name, group), salt, settings)

    def for_id(self, model_id: str, *, salt: str | None = None) -> "ModelStore":
        """The store under an id of the caller's, who vouches that equal tokens give equal rows under it."""
        from kvstore_client.identity import Identity
        from kvstore_client.settings import Settings
        from kvstore_client.store import ModelStore

        return ModelStore(self, Identity(model_id, model_id), salt, Settings())

    def wait_ready(self, timeout: float = 10.0) -> bool:
        return self.connection.wait_ready(timeout)

    def flush(self, timeout: float = 3600.0) -> bool:
        """Waits until all that was put is durable. False, with the reason logged, if it cannot be."""
        self.saver.drain()
        try:
            problem = self.connection.call_patiently("Flush", pb.FlushRequest(), timeout).problem
        except Unavailable:
            return False
        if problem:
            log.warning("not all is durable: %s", problem)
        return not problem

    def stats(self) -> dict[str, Any]:
        """As `kvstore-cli stats --json` prints them. Raises Unavailable if the daemon is away."""
        return as_dict(self.connection.call_patiently("Stats", pb.StatsRequest()))
