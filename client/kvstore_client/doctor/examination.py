"""Runs every check, in the order in which one's failure explains the next one's."""

import functools
import importlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvstore.wire import addresses, options
from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore_client.client import Client
from kvstore_client.doctor import machine
from kvstore_client.doctor.findings import Finding, run_check
from kvstore_client.launch.daemons import answers_soon, private_daemon


def _options() -> str:
    try:
        options.resolve({})
    except InvalidInput:  # Its message quotes the setting, which may be a secret in the wrong place.
        raise KVStoreError("a KVSTORE_* variable or the config file is wrong; `kvstore-cli start` says how") from None
    return "the KVSTORE_* variables and the config file are valid"


def _store_directory(client: Client) -> Path:
    with suppress(KVStoreError):
        if isinstance(client.connection.address, addresses.UnixAddress):
            return Path(client.link.status().directory)
    with suppress(InvalidInput):
        return options.resolve({}).dir
    return addresses.default_directory()


def _load_mlx() -> str:
    importlib.import_module("kvstore_client.doctor.trials")
    return "loads"


def _with_mlx(directory: Path) -> Iterator[Finding]:
    """The private store lies beside the real one, so that it is the same drive that is measured."""
    beside = machine.nearest_existing(directory.parent)
    with (
        tempfile.TemporaryDirectory(
            prefix=".kvstore-doctor-", dir=beside if os.access(beside, os.W_OK) else None
        ) as folder,
        private_daemon(folder, "--budget", "256M", "--disk-budget", "512M") as (address, process),
        Client(address) as shared,
        Client(address, shared_memory=False) as streaming,
    ):
        yield (loading := run_check("MLX", _load_mlx))
        if loading.verdict == "FAIL":
            return
        from kvstore_client.doctor import trials

        yield run_check("Device", trials.device)
        yield run_check("serve", trials.server)
        if not answers_soon(shared, process):
            yield Finding("Private daemon", "FAIL", "it did not start; its message is on standard error")
            return
        runner = trials.Trials(shared, streaming)
        for family in trials.FAMILIES:
            yield run_check(f"{family} cache", functools.partial(runner.round_trip, family))
        yield run_check("Speed", runner.speed)


def examine(client: Client) -> Iterator[Finding]:
    """Runs every check, and yields each finding as it is made.

    `client` is for the user's own daemon, which is only asked about itself.
    """
    directory, address = _store_directory(client), client.connection.address
    yield run_check("System", machine.system)
    yield run_check("Packages", machine.packages)
    yield run_check("Memory", machine.memory)
    yield run_check("Open files", machine.open_files)
    yield run_check("Options", _options)
    yield run_check("Folder", lambda: machine.permissions(directory))
    if isinstance(address, addresses.UnixAddress):
        yield run_check("Socket", lambda: machine.permissions(address.path))
    yield run_check("Free space", lambda: machine.free_space(directory))
    if shutil.which("tmutil"):
        yield run_check("Time Machine", lambda: machine.time_machine(directory))
    yield run_check("Your daemon", lambda: machine.own_daemon(client))
    yield from _with_mlx(directory)
