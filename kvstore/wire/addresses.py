"""Where the daemon listens and keeps its files, as both it and its clients work it out."""

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from kvstore.wire.errors import InvalidInput

# macOS allows 104 bytes, with the final NUL and the shared-memory socket's suffix.
_MAX_SOCKET_PATH_BYTES = 99
SOCKET_LOCK = ".kvstored-lock"


@dataclass(frozen=True)
class UnixAddress:
    """Names a gRPC socket by its absolute path."""

    path: Path

    @property
    def memory_path(self) -> Path:
        """Returns the path of the side socket that hands out shared memory."""
        return Path(f"{self.path}.shm")

    def __str__(self) -> str:
        return f"unix:{self.path}"


@dataclass(frozen=True)
class TcpAddress:
    """Names a host and a port. An IPv6 host is kept without its brackets."""

    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


Address = UnixAddress | TcpAddress


def parse_address(text: str) -> Address:
    """Parses `unix:PATH`, a bare path or `HOST:PORT`. Raises InvalidInput."""
    text = text.strip()
    if text.startswith(("unix:", "/", "./", "../", "~")):
        name = text.removeprefix("unix:").removeprefix("//")
        if not name:
            raise InvalidInput("the address 'unix:' lacks a path")
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
            raise InvalidInput(
                f"the socket path {path} is longer than {_MAX_SOCKET_PATH_BYTES} bytes; choose a shorter one"
            )
        return UnixAddress(path)
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or len(port) > 5 or not 0 < int(port) < 65536:
        raise InvalidInput(f"{text[:200]!r} is not an address; write unix:PATH or HOST:PORT")
    return TcpAddress(host.strip("[]"), int(port))


def grpc_target(address: Address) -> str:
    """Returns the address as gRPC wants it: a URI, in which some characters of a path have a meaning."""
    return str(address).replace("%", "%25").replace("?", "%3F").replace("#", "%23")


def state_directory() -> Path:
    """Returns the user's folder for the default socket and log."""
    # Not the runtime directory: a service and a shell often disagree on that, and macOS sweeps it.
    return platformdirs.user_state_path("kvstore")


def default_log_file() -> Path:
    """Returns where a daemon that `kvstore-cli` starts writes its log."""
    return state_directory() / "kvstored.log"


def default_address() -> str:
    """Returns $KVSTORE_ADDRESS, or else the socket in the user's state directory."""
    return os.environ.get("KVSTORE_ADDRESS") or f"unix:{state_directory() / 'kvstored.sock'}"


def default_directory() -> Path:
    """Returns the store's folder in the user's cache directory."""
    return platformdirs.user_cache_path("kvstore")


def default_config_file() -> Path:
    """Returns the path of `kvstored.toml` in the user's config directory, which need not exist."""
    return platformdirs.user_config_path("kvstore") / "kvstored.toml"


def read_token(token_file: Path | None) -> str | None:
    """Returns the TCP secret, from a file or else from $KVSTORE_TOKEN: never from an argument."""
    if token_file is None:
        token = os.environ.get("KVSTORE_TOKEN", "").strip()
    else:
        try:
            token = token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise InvalidInput(f"cannot read the token file {token_file}: {error.strerror}") from error
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("the token must be one line of ASCII text")
    return token or None
