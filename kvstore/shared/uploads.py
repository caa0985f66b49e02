"""Copies what was put to the bucket, in the background."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from kvstore.format.records import Kind, Record, cell_of
from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.shared import names
from kvstore.shared.connection import BucketConnection, LocalStore
from kvstore.shared.tombstones import Tombstones
from kvstore.wire.errors import Damage, Unavailable

log = logging.getLogger(__name__)

_PUTS_BEFORE_PRUNING = 10_000
_AT_ONCE = 2  # Each holds two parts of a multipart upload in the heap.
_ATTEMPTS = 3


class Uploads:
    """Copies puts to the bucket in order, on a thread of its own.

    Each put is known by its checkpoint's key, and is queued, set aside after an error, or gone from both.

    It leaves only when the bucket has it, or this machine has evicted it. So a flush reads its answer from the
    two tables. Payloads are read when their turn comes. `_changed` guards the tables, and `_working` one upload.
    """

    def __init__(self, connection: BucketConnection, tombstones: Tombstones, local: LocalStore) -> None:
        self._connection, self._tombstones, self._local = connection, tombstones, local
        self._senders = ThreadPoolExecutor(_AT_ONCE, "kvstore-upload")
        self._queued: OrderedDict[bytes, int] = OrderedDict()
        self._set_aside: dict[bytes, int] = {}
        self._changed = threading.Condition()
        self._working = threading.Lock()
        self._last_number = self._outages = 0
        self._prune_at = _PUTS_BEFORE_PRUNING
        self._is_hurried = self._is_stopping = False
        threading.Thread(target=self._run, name="kvstore-uploads", daemon=True).start()

    def pending(self) -> list[bytes]:
        """Returns the keys of the puts that are queued or set aside."""
        with self._changed:
            return [*self._set_aside, *self._queued]

    def count(self) -> int:
        """Returns how many puts are queued or set aside."""
        return len(self._set_aside) + len(self._queued)

    def offer(self, checkpoint: bytes) -> None:
        """Queues a put by its checkpoint's key. One that is queued already keeps its place."""
        with self._changed:
            self._last_number += 1
            self._queued.setdefault(checkpoint, self._last_number)
            self._changed.notify_all()

    def flush(self) -> str | None:
        """Uploads all that was offered so far, whatever the back-off. Returns None if that worked, and else why not."""
        with self._changed:
            sequence, outages = self._last_number, self._outages
            while self._set_aside:
                key, self._queued[key] = self._set_aside.popitem()
                self._queued.move_to_end(key, last=False)
            self._is_hurried = bool(self._queued)
            self._changed.notify_all()
            while any(number <= sequence for number in self._queued.values()):
                if self._outages > outages or self._is_stopping:
                    return f"the shared tier is away: {self._connection.problem}"
                self._changed.wait()
            failed = sum(number <= sequence for number in self._set_aside.values())
        return f"{failed} puts could not be uploaded" if failed else None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the upload that is running, and starts no other until the body ends."""
        with self._working:
            yield

    def stop(self) -> None:
        """Tells the thread to end, and fails any flush that is waiting."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def _run(self) -> None:
        while not self._is_stopping:
            if self.count() > self._prune_at:
                self._prune()
            with self._changed:
                if not self._queued or (self._connection.is_backing_off and not self._is_hurried):
                    self._changed.wait(0.25 if self._queued else None)
                    continue
                key, self._is_hurried = next(iter(self._queued)), False
            try:
                is_done = self._try(key)
            except Unavailable as error:
                self._connection.failed(str(error))
                with self._changed:
                    self._outages += 1
                    self._changed.notify_all()
                continue
            with self._changed:
                number = self._queued.pop(key)
                if not is_done:
                    self._set_aside[key] = number
                self._changed.notify_all()

    def _prune(self) -> None:
        """Forgets the puts that this machine no longer has.

        In a long outage, most of what waits has been thinned or evicted.
        """
        tree = self._local.tree()
        gone = [key for key in self.pending() if tree.find(key) is None]
        with self._changed:
            for key in gone:
                self._queued.pop(key, None)
                self._set_aside.pop(key, None)
            self._prune_at = max(2 * self.count(), _PUTS_BEFORE_PRUNING)
            self._changed.notify_all()

    def _try(self, key: bytes) -> bool:
        """Uploads one put, and returns True if nothing is left to do for it. Raises Unavailable."""
        for _ in range(_ATTEMPTS):
            try:
                with self._working:
                    self._upload(key)
            except Damage:
                continue  # Most often a block was replaced by a longer one meanwhile.
            except Unavailable:
                raise
            except Exception:
                log.exception("an upload failed")
                return False
            self._connection.worked()
            return True
        return False

    def _upload(self, key: bytes) -> None:
        tree = self._local.tree()
        checkpoint = tree.find(key)
        prompt = prompt_of(tree, checkpoint) if checkpoint else None
        if prompt is None or not prompt.longest(prompt.length, prompt.length):
            return  # Evicted or thinned since.
        folder = names.chain_folder(prompt.chain)
        records = list({use.record.key: use.record for use in prompt.uses(prompt.length)[0]}.values())
        lacking = self._lacking(folder, records)
        rows = [record for record in lacking if record.kind != Kind.CHECKPOINT]
        for start in range(0, len(rows), 4 * _AT_ONCE):
            sent = [self._senders.submit(self._send, folder, r) for r in rows[start : start + 4 * _AT_ONCE]]
            wait(sent)
            for future in sent:
                future.result()
        # Last, so that no reader meets a checkpoint without its rows.
        if records[-1].kind == Kind.CHECKPOINT:
            if records[-1] in lacking:
                self._send(folder, records[-1])
            self._mark(folder, prompt, records[-1])

    def _lacking(self, folder: str, records: Sequence[Record]) -> list[Record]:
        """Returns the records that the bucket does not have.

        A trim takes tails first. So if the last of the blocks that were seen lately is there, all of them are.
        """
        seen = [record for record in records if record.is_anchor and self._connection.remembers(record.key)]
        trusted = set() if not seen or self._lacks(folder, seen[-1]) else {record.key for record in seen}
        unsure = [record for record in records if record.key not in trusted]
        answers = self._connection.requests.map(lambda record: self._lacks(folder, record), unsure)
        return [record for record, lacks in zip(unsure, answers, strict=True) if lacks]

    def _mark(self, folder: str, prompt: Prompt, checkpoint: Record) -> None:
        if prompt.chain.geometry.has_state:
            self._connection.objects.write_mark(
                names.mark_path(folder, prompt.anchor, cell_of(prompt.length), checkpoint)
            )

    def _lacks(self, folder: str, record: Record) -> bool:
        path = names.record_path(folder, record)
        modified = self._connection.objects.modified(path)
        if modified is None or self._tombstones.hides(path, modified):
            return True
        self._connection.remember(record.key)
        return False

    def _send(self, folder: str, record: Record) -> None:
        path, objects = names.record_path(folder, record), self._connection.objects
        with self._local.payload(record) as chunks:
            self._connection.bytes_uploaded += objects.write(path, record, chunks)
        self._connection.remember(record.key)
