"""The latest evictions that someone asked for. Workers read it, and drop what they hold of those prompts."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvstore.format.clock import Clock
from kvstore.format.evictions import EMPTY_LOG, MAX_LOGGED
from kvstore.format.interfaces import Metadata
from kvstore.v1 import kvstore_pb2 as pb


@dataclass
class _Entry:
    eviction: pb.Eviction
    ended_at: int | None = None
    is_scrubbed: bool = False
    """The files are known to hold nothing of what it removed."""


class EvictionLog:
    """Lists evictions, oldest first, under a version that changes whenever one begins or ends.

    `_lock` guards the list. `_publishing` is taken before it, and orders the start of an eviction with the puts that
    name a version. Only the disk thread attaches and saves.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock, self._publishing = threading.Lock(), threading.RLock()
        self._entries: dict[int, _Entry] = {}
        self._metadata: Metadata | None = None
        self.version = EMPTY_LOG

    def _changed(self) -> None:
        while len(self._entries) > MAX_LOGGED:
            ended = [entry for entry in self._entries.values() if entry.ended_at is not None][:2]
            if len(ended) < 2:
                break
            # A worker that has missed so many drops all that it had.
            ended[1].eviction = pb.Eviction(id=ended[1].eviction.id)
            ended[1].ended_at = max(entry.ended_at or 0 for entry in ended)
            ended[1].is_scrubbed &= ended[0].is_scrubbed
            del self._entries[ended[0].eviction.id]
        self.version = secrets.token_bytes(8)

    def describe(self, request: pb.EvictionsRequest) -> pb.EvictionsResponse:
        """Returns the version, and the evictions unless the worker has that version."""
        with self._lock:
            response, now = pb.EvictionsResponse(version=self.version), self._clock.now()
            for entry in self._entries.values() if request.version != self.version else ():
                response.evictions.append(entry.eviction)
                if entry.ended_at is not None:
                    response.evictions[-1].seconds_since_end = (now - entry.ended_at) / 1e9
        return response

    @contextmanager
    def steady(self) -> Iterator[bytes]:
        """Yields the version. Until the body ends, no other thread begins an eviction or enters here."""
        with self._publishing:
            yield self.version

    def begin(self, eviction: pb.Eviction) -> int:
        """Adds an eviction that is about to run, and returns its id."""
        with self._publishing, self._lock:
            eviction.id = secrets.randbits(64)
            self._entries[eviction.id] = _Entry(eviction)
            self._changed()
        return eviction.id

    def end(self, ids: list[int]) -> None:
        """Notes that evictions will remove nothing more. What workers compute from now on may be stored."""
        with self._lock:
            for each in ids:
                self._entries[each].ended_at = self._clock.now()
            self._changed()

    def to_scrub(self) -> list[int]:
        """Returns the evictions that have ended, and whose remains may still be in the files."""
        with self._lock:
            return [key for key, entry in self._entries.items() if not (entry.ended_at is None or entry.is_scrubbed)]

    def note_scrubbed(self, ids: list[int]) -> None:
        """Notes that the files hold nothing of what those evictions removed."""
        with self._lock:
            for entry in filter(None, map(self._entries.get, ids)):
                entry.is_scrubbed = True

    def attach(self, metadata: Metadata | None) -> None:
        """Takes in the evictions of a store that has been opened. None, when it is closed."""
        self._metadata, stored = metadata, {}
        for message, ended_at, is_scrubbed in (metadata and metadata.read_metadata("evictions")) or ():
            self._clock.resume_after(ended_at or 0)
            eviction = pb.Eviction.FromString(message)
            stored[eviction.id] = _Entry(eviction, ended_at or self._clock.now(), is_scrubbed)
        if stored:
            with self._lock:
                self._entries = stored | self._entries
                self._changed()

    def save(self) -> None:
        """Writes the list. Raises OSError.

        A prefix's digest would give away its last token, so after a restart it stands for its whole model and salt.
        """
        rows = []
        with self._lock:
            for entry in self._entries.values():
                eviction = pb.Eviction()
                eviction.CopyFrom(entry.eviction)
                eviction.ClearField("prefixes")
                rows.append([eviction.SerializeToString(), entry.ended_at, entry.is_scrubbed])
        if self._metadata:
            self._metadata.write_metadata("evictions", rows)
