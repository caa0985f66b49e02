"""Checks of versions, limits, permissions and space. They change nothing."""

import importlib.metadata
import os
import platform
import resource
import shutil
import stat
import subprocess
from pathlib import Path

import psutil

from kvstore.ssd.directory import contains_store
from kvstore.wire.errors import KVStoreError
from kvstore.wire.limits import GIB
from kvstore.wire.text import format_size
from kvstore_client.client import Client
from kvstore_client.doctor.findings import Doubt
from kvstore_client.insight.status import daemon_status

_PACKAGES = ("mlx-kvstore", "mlx", "mlx-lm", "mlx-vlm", "grpcio", "lmdb", "numpy")
_OLDEST_MACOS = 14
_LEAST_OPEN_FILES = 2048
_SHARED_TIERS = {True: "an encrypted shared tier", False: "a shared tier that is not encrypted", None: "a shared tier"}
_LEAST_FREE_BYTES = 10 * GIB
_TMUTIL_SECONDS = 30


def system() -> str:
    """Returns the OS, processor and Python version, or raises KVStoreError on a Mac that cannot run MLX."""
    macos = platform.mac_ver()[0]
    name = f"macOS {macos}" if macos else f"{platform.system()} {platform.release()}"
    text = f"{name} on {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    if macos and platform.machine() != "arm64":
        raise KVStoreError(f"{text}; MLX needs Apple silicon, and a Python that does not run under Rosetta")
    if macos and int(macos.split(".")[0]) < _OLDEST_MACOS:
        raise KVStoreError(f"{text}; MLX needs macOS {_OLDEST_MACOS} or later")
    return text


def packages() -> str:
    """Returns the installed versions of kvstore and its main dependencies."""
    found = ((name, next(iter(importlib.metadata.distributions(name=name)), None)) for name in _PACKAGES)
    return ", ".join(f"{name} {package.version}" for name, package in found if package)


def memory() -> str:
    """Returns how much RAM is available, or raises Doubt if that is too little for the RAM tier."""
    usage = psutil.virtual_memory()
    text = f"{format_size(usage.available)} available of {format_size(usage.total)}"
    if usage.available < min(usage.total // 10, 2 * GIB):
        raise Doubt(f"{text}; with so little, the daemon gives up its RAM tier")
    return text


def open_files() -> str:
    """Returns a note on the limit of open files, or raises Doubt if the hard limit is too low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < _LEAST_OPEN_FILES:
        raise Doubt(f"a process may have only {hard}, which limits the daemon's clients; see `ulimit -Hn`")
    return f"{soft:,}, which the daemon can raise" if 0 <= soft < _LEAST_OPEN_FILES else "enough"


def nearest_existing(path: Path) -> Path:
    """Returns the path if it exists, or else its closest ancestor that does."""
    return next(each for each in (path, *path.parents) if each.exists())


def permissions(path: Path) -> str:
    """Checks that the store's directory or a socket is writable and private, and returns what it found.

    The path may not have been made yet.
    """
    existing = nearest_existing(path)
    if not os.access(existing, os.W_OK):
        raise KVStoreError(f"{existing} cannot be written to")
    if existing != path:
        return f"{path} can be made"
    found = path.stat()
    if found.st_uid != os.geteuid():
        raise Doubt(f"{path} belongs to another user")
    if found.st_mode & 0o077:
        raise Doubt(f"other users can open {path} (mode {stat.S_IMODE(found.st_mode):o}); run `chmod go=` on it")
    return f"{path} is private"


def free_space(directory: Path) -> str:
    """Returns the free space on the directory's drive, or raises Doubt if it is under 10 GiB."""
    usage = shutil.disk_usage(nearest_existing(directory))
    text = f"{format_size(usage.free)} of {format_size(usage.total)}"
    if usage.free < _LEAST_FREE_BYTES:
        raise Doubt(f"{text}; one long conversation takes several GiB")
    return text


def _tmutil(verb: str, path: Path) -> str:
    return subprocess.run(["tmutil", verb, path], capture_output=True, text=True, timeout=_TMUTIL_SECONDS).stdout


def time_machine(directory: Path) -> str:
    """Names the snapshots that keep what the store deletes, and raises Doubt if the store is being backed up."""
    existing = nearest_existing(directory).resolve()
    drive = next(each for each in (existing, *existing.parents) if each.is_mount())
    snapshots = sorted(word for word in _tmutil("listlocalsnapshots", drive).split() if "TimeMachine" in word)
    text = "no local snapshots"
    if snapshots:
        names = " to ".join(dict.fromkeys([snapshots[0], snapshots[-1]]))
        text = (
            f"{len(snapshots)} local snapshots ({names}) hold what the store has deleted, and its space, for about a "
            f"day; `tmutil deletelocalsnapshots {drive}` frees it"
        )
    if contains_store(directory) and "[Excluded]" not in _tmutil("isexcluded", existing):
        raise Doubt(f"it backs up the prompts in {directory}; exclude that in its settings. It has {text}")
    return text


def own_daemon(client: Client) -> str:
    """Returns the version and budgets of the user's daemon, or raises Doubt if it is away or has problems.

    It names no model, worker or bucket.
    """
    if not client.wait_ready(0):
        raise Doubt("none answers; `kvstore-cli start` starts one")
    facts = daemon_status(client)
    ram, ssd = (format_size(facts[tier]["budget_bytes"]) for tier in ("ram", "ssd"))
    text = f"version {facts['version']}, {ram} of RAM, {ssd} of SSD"
    if facts["shared"]:
        text += f", {_SHARED_TIERS[facts['shared']['encrypted']]}"
    problems = [
        "The shared tier has a problem; see `kvstore-cli status`" if problem.startswith("Shared") else problem
        for problem in facts["problems"]
    ]
    if problems:
        raise Doubt(". ".join([text, *problems]))
    return text
