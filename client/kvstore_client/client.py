"""The entry point: one daemon, and the stores of its models."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kvstore.wire.addresses import default_address, parse_address, read_token
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore_client.transport.connection import Connection
from kvstore_client.transport.link import Link

# The methods import these when they are called, so that the command line starts without MLX.
if TYPE_CHECKING:
    from kvstore_client.caching.live import LiveCaches
    from kvstore_client.caching.settings import Settings
    from kvstore_client.identity.models import Identity
    from kvstore_client.store import ModelStore

log = logging.getLogger("kvstore_client")


def as_dict(message: Any) -> dict[str, Any]:
    """Returns a protobuf message as plain values. Protobuf's own JSON would turn every 64-bit number into text."""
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
    """Opens the stores of models on one daemon.

    Connects on first use, and again whenever it must. Threads may share one.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        timeout: float = 3.0,
        shared_memory: bool = True,
        live_bytes: int | None = None,
    ) -> None:
        if not timeout > 0:
            raise InvalidInput(f"the timeout must be above 0 seconds, not {timeout}")
        if live_bytes is not None and live_bytes < 0:
            raise InvalidInput(f"live_bytes must be 0 or more, not {live_bytes}")
        self.connection = Connection(
            parse_address(str(address or default_address())),
            token or read_token(_path(token_file, "KVSTORE_TOKEN_FILE")),
            _path(tls_ca, "KVSTORE_TLS_CA"),
            timeout,
        )
        self.link = Link(self.connection, shared_memory)
        self._live_bytes = live_bytes
        self._live: LiveCaches | None = None

    @property
    def misses(self) -> Counter[str]:
        """Returns this client's counts of misses, by `Reason.kind`."""
        return self.link.misses

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finishes the saves that run in the background, and lets the live caches go."""
        self._finish_saves()
        if self._live:
            self._live.trim_to(n_sequences=0)
        self.link.reporter.drain()
        self.link.evictions.stop_polling()
        self.connection.close()

    def _finish_saves(self) -> None:
        self.link.saver.drain()
        if self._live:
            self._live.save_again()
            self.link.saver.drain()

    def _store(self, identity: "Identity", salt: str | None, settings: "Settings") -> "ModelStore":
        from kvstore_client.caching.live import LiveCaches
        from kvstore_client.store import ModelStore

        if self._live is None:
            self._live = LiveCaches(max_bytes=self._live_bytes)
        store = ModelStore(self.link, self._live, identity, salt, settings)
        store.settle()
        self.link.read_ahead(store.scope.model)
        return store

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
        """Returns the store of a loaded model. It reads all the weights once, and later those that change."""
        from kvstore_client.caching.settings import Settings
        from kvstore_client.identity.models import ModelIdentity
        from kvstore_client.ranks import Ranks

        settings = Settings(draft_model, max_kv_size, kv_bits, kv_group_size, quantized_kv_start)
        return self._store(ModelIdentity(model, name, Ranks(group)), salt, settings)

    def for_id(self, model_id: str, *, salt: str | None = None) -> "ModelStore":
        """Returns the store under an id of the caller's, who vouches that equal tokens give equal rows under it."""
        from kvstore_client.caching.settings import Settings
        from kvstore_client.identity.models import Identity

        return self._store(Identity(model_id), salt, Settings())

    def wait_ready(self, timeout: float = 10.0) -> bool:
        """Returns True once the daemon answers, or False after `timeout` seconds."""
        return self.connection.wait_ready(timeout)

    def flush(self, timeout: float = 3600.0) -> bool:
        """Waits until all that was put is durable. False, with the reason logged, if it cannot be."""
        self._finish_saves()
        self.link.reporter.drain()
        try:
            problem = self.link.flush(timeout).problem
        except Unavailable:
            return False
        if problem:
            log.warning("not all is durable: %s", problem)
        return not problem

    def stats(self) -> dict[str, Any]:
        """Returns the daemon's statistics, as `kvstore-cli stats --json` prints them.

        Raises Unavailable if the daemon is away.
        """
        self.link.reporter.drain()
        return as_dict(self.link.stats())
