"""Starts daemons: one that outlives its starter, again after a crash, or a private one for a moment."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvstore.wire import occupant, options
from kvstore.wire.addresses import UnixAddress, default_log_file
from kvstore.wire.errors import KVStoreError
from kvstore_client.client import Client

log = logging.getLogger("kvstore_client")

DAEMON = (sys.executable, "-P", "-m", "kvstored")
_START_SECONDS = 60
_WATCH_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0

Process = subprocess.Popen[bytes]


def arguments_for(flags: Mapping[str, Any]) -> list[str]:
    """Returns the daemon's arguments as this shell would start it, for a start without its variables or directory."""
    resolved, arguments = options.resolve(flags), []
    for name in options.NAMES:
        value = flags.get(name) or os.environ.get(f"KVSTORE_{name.upper()}")
        if value and name == "listen":
            arguments += [word for address in resolved.listen for word in ("--listen", str(address))]
        elif value:
            is_path = options.is_path(name, value)
            arguments += [options.flag(name), os.path.abspath(os.path.expanduser(value)) if is_path else value]
    return arguments


def with_log_file(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags with a log file set, for a daemon that has no terminal."""
    return {**flags, "log_file": str(options.resolve(flags).log_file or default_log_file())}


def answers_soon(client: Client, process: Process) -> bool:
    """Returns True once a daemon answers, or False if none has when the process exits or about a minute passes."""
    for _ in range(_START_SECONDS * 5):
        if client.wait_ready(0.2):
            return True
        if process.poll() is not None:
            return client.wait_ready(2)  # Another program may have won the race to start one.
    return False


def _without_options() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("KVSTORE_")}


def _spawn(arguments: list[str]) -> Process:
    """Its standard error goes to its log, for what it says before that is set up, or as it crashes."""
    path = arguments[arguments.index("--log-file") + 1]
    # The arguments hold every option. This process's variables must not add to those of a daemon that it restarts.
    environment = _without_options() | {"KVSTORE_TOKEN": os.environ.get("KVSTORE_TOKEN", "")}
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
        process = subprocess.Popen(
            [*DAEMON, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=file,
            cwd="/",
            env=environment,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name="kvstore-reaper", daemon=True).start()
    return process


def start(client: Client, flags: Mapping[str, Any]) -> int | None:
    """Starts a daemon that outlives this process, and returns its pid; None if another program has just started one.

    Raises KVStoreError with its last words.
    """
    resolved = options.resolve(flags)
    flags = with_log_file(flags) | {"dir": str(resolved.dir), "listen": tuple(map(str, resolved.listen))}
    process = _spawn([*arguments_for(flags), "--watched"])
    if answers_soon(client, process):
        return process.pid if client.link.status().pid == process.pid else None
    if process.poll() is None:
        raise KVStoreError(f"kvstored (pid {process.pid}) does not answer yet; see {flags['log_file']}")
    with open(flags["log_file"], encoding="utf-8", errors="replace") as file:
        last_words = (file.read().splitlines() or ["it left no message"])[-1]
    raise KVStoreError(f"kvstored did not start: {last_words.removeprefix('kvstored: ')}")


def restart_after_crashes(address: UnixAddress) -> None:
    """Starts a thread that restarts the daemon after each crash, for as long as this process lives.

    A daemon that was stopped, or that someone else started, is left alone.
    """

    def watch() -> None:
        pause = _WATCH_SECONDS
        while True:
            time.sleep(pause)
            last = occupant.read(address)
            if not (last and last.restart_with) or occupant.is_a_daemon(last.pid):
                pause = max(pause / 2, _WATCH_SECONDS)
                continue
            log.warning("kvstored (pid %d) has died; starting another", last.pid)
            try:
                _spawn(last.restart_with)
            except OSError as error:
                log.warning("cannot start kvstored: %s", error)
            pause = min(pause * 4, _LONGEST_PAUSE_SECONDS)

    threading.Thread(target=watch, name="kvstore-watch", daemon=True).start()


@contextmanager
def private_child(*command: str, **popen_options: Any) -> Iterator[Process]:
    """Yields a child process that none of the user's own kvstore settings reach, and terminates it on exit."""
    with subprocess.Popen(command, env=_without_options(), **popen_options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def private_daemon(directory: str, *flags: str) -> Iterator[tuple[str, Process]]:
    """Runs a daemon on a temporary socket, and terminates it on exit.

    Yields its address and its process at once; see `answers_soon`.
    """
    # Not $TMPDIR: on macOS that is too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="kvstore-socket-", dir="/tmp") as folder:
        address = f"unix:{folder}/socket"
        ours = ["--dir", directory, "--listen", address, "--config", os.devnull, "--log-level", "warning"]
        with private_child(*DAEMON, *ours, *flags) as process:
            yield address, process
