"""What a check reports."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from kvstore.wire.errors import KVStoreError


class Finding(NamedTuple):
    """Holds one check's verdict, and the detail that the report prints beside it."""

    name: str
    verdict: Literal["ok", "warn", "FAIL"]
    detail: str


class Doubt(Exception):
    """Signals from a check that the store works, but not as well as it could."""


def run_check(name: str, check: Callable[[], str]) -> Finding:
    """Runs a check, and returns its finding: "ok" if it returns, "warn" for Doubt, and "FAIL" for other errors.

    A check returns what it found, or raises.
    """
    try:
        return Finding(name, "ok", check())
    except Doubt as doubt:
        return Finding(name, "warn", str(doubt))
    except (KVStoreError, OSError) as error:
        return Finding(name, "FAIL", str(error))
    except Exception as error:  # Finding the unforeseen is what this is for.
        return Finding(name, "FAIL", f"{type(error).__name__}: {error}")
