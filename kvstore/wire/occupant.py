"""Which process has a socket. The daemon says so in the socket's lock file, so it can be found even if it hangs."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kvstore.wire.addresses import SOCKET_LOCK, UnixAddress


class Occupant(NamedTuple):
    pid: int
    restart_with: list[str] | None
    """The arguments of a daemon that `kvstore-cli` started, until it is told to stop."""


def write(address: UnixAddress, occupant: Occupant) -> None:
    with suppress(OSError):  # A full disk must not keep the daemon from starting.
        Path(f"{address.path}{SOCKET_LOCK}").write_text(json.dumps(occupant._asdict()))


def read(address: UnixAddress) -> Occupant | None:
    """The last one, which may be gone. Another user's file is not believed."""
    try:
        with open(f"{address.path}{SOCKET_LOCK}") as file:
            return Occupant(**json.load(file)) if os.fstat(file.fileno()).st_uid == os.geteuid() else None
    except (OSError, ValueError, TypeError):
        return None


def is_a_daemon(pid: int) -> bool:
    """False for one that has ended, and for another program that has got its number since."""
    try:
        return any(Path(word).name == "kvstored" for word in psutil.Process(pid).cmdline()[:4])
    except psutil.Error:
        return False
