"""What the operating system says about memory, and its nameless shared memory."""

import ctypes
import mmap
import os
import platform
import secrets
import sys
from pathlib import Path

import psutil

from kvstore.wire.limits import GIB

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MACOS_NORMAL_PRESSURE = 1


def open_posix_segment() -> int:
    """Returns the descriptor of an empty POSIX shared-memory object.

    macOS has no memfd. The name lives for an instant, so a crash leaks nothing.
    """
    import _posixshmem  # ctypes cannot call the variadic shm_open on Apple silicon.

    name = f"/kvstore-{secrets.token_hex(8)}"
    descriptor: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return descriptor


def _open_memfd() -> int:
    """Calls the C library, since conda's Python is built without `os.memfd_create`."""
    mfd_cloexec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvstore", mfd_cloexec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def open_segment() -> int:
    """Returns the descriptor of an empty shared-memory file that has no name."""
    if sys.platform == "linux":
        return _open_memfd()
    else:
        return open_posix_segment()


def discard_pages(mapping: mmap.mmap) -> None:
    """Frees the pages even if a paused client still maps them. macOS frees them at the last unmap."""
    if sys.platform == "linux":
        # Python's own madvise would hold the GIL, and every call, for as long as the pages take to free.
        start = ctypes.c_char.from_buffer(mapping)
        ctypes.CDLL(None).madvise(ctypes.byref(start), ctypes.c_size_t(len(mapping)), mmap.MADV_REMOVE)


def share_one_heap() -> None:
    """Makes glibc use one heap for all threads. Each of several would keep its largest load of freed pieces."""
    if platform.libc_ver()[0] == "glibc":
        m_arena_max = -8
        ctypes.CDLL(None).mallopt(m_arena_max, 1)


def trim_heap() -> None:
    """Gives freed heap memory back to the system.

    glibc keeps freed memory that lies below memory in use. macOS's allocator gives it back by itself.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cgroup_memory(membership: str, root: Path = _CGROUP_ROOT) -> list[tuple[int, int]]:
    """Returns the limit and the bytes available of each control group above this process; psutil ignores them."""
    found = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            base, names = root, ("memory.max", "memory.current", "")
        elif controllers == "memory":
            base, names = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (base / relative, *(base / parent for parent in relative.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):
                continue  # Not visible from here, or "max".
            cache = sum(int(stat.get(f"{names[2]}{age}_file", 0)) for age in ("active", "inactive"))
            found.append((limit, limit - used + cache))
    return found


def _limits() -> list[tuple[int, int]]:
    memory = psutil.virtual_memory()
    membership = Path("/proc/self/cgroup")
    groups = cgroup_memory(membership.read_text()) if membership.exists() else []
    return [(memory.total, memory.available), *groups]


def total_bytes() -> int:
    """Returns the machine's memory, or a control group's limit if that is less."""
    return min(limit for limit, _ in _limits())


def available_bytes() -> int:
    """Returns how much more this process could take before the system or its control group must swap or kill."""
    return min(available for _, available in _limits())


def _macos_pressure_level() -> int:
    level = ctypes.c_int(_MACOS_NORMAL_PRESSURE)
    size = ctypes.c_size_t(ctypes.sizeof(level))
    name = b"kern.memorystatus_vm_pressure_level"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0))
    return level.value


def under_pressure() -> bool:
    """Returns True if the machine or a control group is short of memory, or macOS says so."""
    # macOS warns only once its compressor holds half of all unwired memory, so what is available counts there too.
    if sys.platform == "darwin" and _macos_pressure_level() > _MACOS_NORMAL_PRESSURE:
        return True
    return any(available < min(limit // 10, 2 * GIB) for limit, available in _limits())
