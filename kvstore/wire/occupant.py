"""Which process has a socket. The daemon says so in the socket's lock file, so it can be found even if it hangs."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kvstore.wire.addresses import SOCKET_LOCK, UnixAddress


class Occupant(NamedTuple):
    """Names the process that has a socket, and how to start it again."""

    pid: int
    restart_with: list[str] | None
    """The arguments of a daemon that `kvstore-cli` started, until it is told to stop."""


def write(address: UnixAddress, occupant: Occupant) -> None:
    """Records the occupant in the socket's lock file, and ignores a failure."""
    with suppress(OSError):  # A full disk must not keep the daemon from starting.
        Path(f"{address.path}{SOCKET_LOCK}").write_text(json.dumps(occupant._asdict()))


def read(address: UnixAddress) -> Occupant | None:
    """Returns the last occupant, which may be gone, or None. Another user's file is not believed."""
    try:
        with open(f"{address.path}{SOCKET_LOCK}") as file:
            return Occupant(**json.load(file)) if os.fstat(file.fileno()).st_uid == os.geteuid() else None
    except (OSError, ValueError, TypeError):
        return None


def is_a_daemon(pid: int) -> bool:
    """Returns True if a kvstored has that pid now, and not another program that has got the number since."""
    try:
        return any(Path(word).name == "kvstored" for word in psutil.Process(pid).cmdline()[:4])
    except psutil.Error:
        return False
