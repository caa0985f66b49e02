"""The store's directory: who may use it, what is in it, and how it was left."""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import xxhash

from kvstore.format.records import FORMAT_VERSION, seal, unseal
from kvstore.wire.addresses import SOCKET_LOCK
from kvstore.wire.errors import Damage, InvalidInput, KVStoreError

# The version is in a name, where no damage to a file's contents can alter it.
_MARKER = re.compile(r"kvstore-format-(\d+)")
_DATABASE = re.compile(r"(index|volume)-(\d{8})\.mdb")
_METADATA = ("budget", "deleted", "pins", "quotas", "ghosts", "register", "evicted", "evictions", "uploads")
_OURS = re.compile(rf"{_DATABASE.pattern}(-lock|\.new|\.new-lock)?|(clean|reserve|{'|'.join(_METADATA)})\.kvs(\.new)?")
# What macOS, Linux and Windows leave in a folder, or at a drive's root.
_HARMLESS = re.compile(
    r"\.(DS_Store|localized|fseventsd|Spotlight-V100|DocumentRevisions-V100.*|TemporaryItems|Trashes|Trash-\d+|apdisk"
    r"|VolumeIcon\.(icns|ico)|metadata_never_index.*|com\.apple\..*|_.*)"
    r"|Icon\r|lost\+found|System Volume Information|\$RECYCLE\.BIN"
)

# Drives are mounted in these, or in a folder of the user's name in them.
_MOUNT_ROOTS = ("/Volumes", "/mnt", "/media", "/run/media")


class DriveAbsent(KVStoreError):
    """Says that the store's directory is on a drive that is not there."""


def full_sync(descriptor: int) -> bool:
    """Flushes a file through the drive's own cache, which fsync on macOS does not.

    Returns False if the file system offers no more than fsync.
    """
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return True
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # As on SMB.
                raise
    os.fsync(descriptor)
    return sys.platform != "darwin"


def _check_drive(path: Path, device: int | None) -> None:
    """Raises DriveAbsent if the path's drive is not mounted.

    Making the directory while its drive is away would fill the disk that the drive is mounted on.
    """
    if contains_store(path):
        return
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.exists():
        is_absent = True  # A link to nothing.
    elif device is not None:
        is_absent = nearest.stat().st_dev != device
    else:
        real = path.resolve()
        root = next((each for each in real.parents if str(each) in _MOUNT_ROOTS), None)
        below = [each for each in (real, *real.parents) if root and each.is_relative_to(root)]
        is_absent = bool(below) and not any(each.is_mount() for each in below)
    if is_absent:
        raise DriveAbsent(f"the drive that holds {path} is not mounted")


def allocated_bytes(path: Path) -> int:
    """Returns the space that a file takes on its disk, or 0 if it does not exist."""
    try:
        return path.stat().st_blocks * 512
    except FileNotFoundError:
        return 0


def contains_store(path: Path) -> bool:
    """Returns True if the folder has a store's format file, of any version."""
    return any(path.glob("kvstore-format-*"))


def contains_volumes(path: Path) -> bool:
    """Returns True if the folder has any stored records."""
    return any(path.glob("volume-*.mdb"))


class Directory:
    """Locks the store's directory until it is closed, and names and measures its files."""

    def __init__(self, path: Path, device: int | None = None) -> None:
        """Makes the directory if need be, and locks it.

        `device` is the one that the store was on, if it has been open before.
        """
        self.path = path
        try:
            _check_drive(path, device)
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise InvalidInput(f"cannot use {path} as the store's directory: {error.strerror}") from error
        try:
            self._lock_and_check()
            self.device = os.fstat(self._descriptor).st_dev
            self.has_full_sync = full_sync(self._descriptor)
        except BaseException:
            self.close()
            raise

    def _lock_and_check(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(f"another kvstored is using {self.path}") from None
        if os.fstat(self._descriptor).st_uid != os.geteuid():
            raise InvalidInput(f"{self.path} belongs to another user; choose a folder of your own as --dir")
        names = {name for name in os.listdir(self.path) if not _HARMLESS.fullmatch(name)}
        versions = [int(match[1]) for name in names if (match := _MARKER.fullmatch(name))]
        if max(versions, default=0) > FORMAT_VERSION:
            raise InvalidInput(
                f"{self.path} holds a store of format {max(versions)}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade kvstore or choose another --dir"
            )
        sockets = {name for name in names if (self.path / name).is_socket() or name.endswith(SOCKET_LOCK)}
        foreign = sorted(name for name in names - sockets if not _OURS.fullmatch(name))
        if foreign and not versions:
            raise InvalidInput(
                f"{self.path} holds files that are not kvstore's, such as {foreign[0]!r}; choose an empty --dir"
            )
        os.fchmod(self._descriptor, 0o700)
        if not versions:
            self._marker.touch(0o600)
        for name in names:
            if _OURS.fullmatch(name) and name.endswith((".new", ".new-lock")):
                (self.path / name).unlink()

    def close(self) -> None:
        """Releases the lock."""
        os.close(self._descriptor)

    def sync(self) -> None:
        """Makes the creations, renames and deletions in it outlast a power cut."""
        full_sync(self._descriptor)

    def is_in_place(self) -> bool:
        """Returns False once the directory has been deleted, emptied, moved, or unmounted."""
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self._descriptor)) and self._marker.exists()
        except OSError:
            return False

    @property
    def _marker(self) -> Path:
        return self.path / f"kvstore-format-{FORMAT_VERSION}"

    def database(self, kind: str, number: int) -> Path:
        """Returns the path of the "index" or "volume" file of that number."""
        return self.path / f"{kind}-{number:08}.mdb"

    def numbers(self, kind: str) -> list[int]:
        """Returns the numbers of the "index" or "volume" files that exist, in order."""
        matches = (_DATABASE.fullmatch(name) for name in os.listdir(self.path))
        return sorted(int(match[2]) for match in matches if match and match[1] == kind)

    def _files(self, pattern: re.Pattern[str]) -> list[Path]:
        return sorted(path for path in self.path.glob("*") if pattern.fullmatch(path.name))

    def free_bytes(self) -> tuple[int, int]:
        """Returns the free and the total space of the file system."""
        usage = shutil.disk_usage(self.path)
        return usage.free, usage.total

    def allocated_bytes(self) -> int:
        """Returns the space that all its files take."""
        return sum(allocated_bytes(path) for path in self._files(_OURS))

    def metadata_bytes(self) -> int:
        """Returns the space that the metadata files take."""
        return sum(allocated_bytes(self.path / f"{name}.kvs") for name in _METADATA)

    def read_metadata(self, name: str) -> Any:
        """Returns a small file's contents; None if it is missing or damaged."""
        try:
            return unseal(name.encode(), (self.path / f"{name}.kvs").read_bytes())[0]
        except (OSError, Damage):
            return None

    def write_metadata(self, name: str, value: Any) -> None:
        """Replaces a small file atomically and durably. Raises OSError."""
        draft = self.path / f"{name}.kvs.new"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(seal(name.encode(), value))
            file.flush()
            full_sync(file.fileno())
        draft.replace(self.path / f"{name}.kvs")
        self.sync()

    def _signature(self) -> list[list[Any]]:
        """Returns a description of the databases that any change alters.

        The index is small enough to checksum whole. For volumes, size and time must do.
        """
        signature = []
        for path in self._files(_DATABASE):
            with path.open("rb") as file:
                stat = os.fstat(file.fileno())
                checksum = hashlib.file_digest(file, xxhash.xxh3_64).digest() if "index" in path.name else b""
            signature.append([path.name, stat.st_size, stat.st_mtime_ns, checksum])
        return signature

    def record_clean_stop(self) -> None:
        """Saves the databases' signature, so that the next start need not verify them."""
        self.write_metadata("clean", self._signature())

    def take_clean_stop(self) -> bool:
        """Returns True if the databases are just as an orderly stop left them, and deletes the record of that stop."""
        signature = self._signature()
        clean: bool = not signature or self.read_metadata("clean") == signature
        (self.path / "clean.kvs").unlink(missing_ok=True)
        self.sync()
        return clean
