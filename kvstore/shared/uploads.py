"""Copies what was put to the bucket, in the background."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

from kvstore.engine.tiers import LocalTiers
from kvstore.engine.transfers import Interrupted, Reading
from kvstore.format.records import Kind, Record, cell_of
from kvstore.matching.prompt import Prompt, Use
from kvstore.ram.arena import chunks
from kvstore.retention.pruning import prompt_of
from kvstore.shared import names
from kvstore.shared.evicted import Evicted
from kvstore.shared.link import Link
from kvstore.wire.errors import Damage, Unavailable

log = logging.getLogger(__name__)

_MAX_QUEUED_PUTS = 10_000
_AT_ONCE = 2  # Each holds two parts of a multipart upload in the heap.


class Uploads:
    """The queue holds only the key of each put's checkpoint; payloads are read when their turn comes."""

    def __init__(self, link: Link, evicted: Evicted, tiers: LocalTiers, loaders: Executor) -> None:
        self._link, self._evicted, self._tiers, self._loaders = link, evicted, tiers, loaders
        self._senders = ThreadPoolExecutor(_AT_ONCE, "kvstore-upload")
        self._queue: dict[bytes, int] = {}
        self._changed = threading.Condition()
        self._working = threading.Lock()
        self._tickets = self._failures = self._dropped = 0
        self._hurry = self._stopping = False
        threading.Thread(target=self._run, name="kvstore-uploads", daemon=True).start()

    def pending(self) -> list[bytes]:
        with self._changed:
            return list(self._queue)

    def offer(self, checkpoint: bytes) -> None:
        with self._changed:
            self._tickets += 1
            self._queue.setdefault(checkpoint, self._tickets)
            if len(self._queue) > _MAX_QUEUED_PUTS:
                del self._queue[next(iter(self._queue))]
                self._dropped += 1
            self._changed.notify_all()

    def flush(self) -> str:
        """Tries at once, whatever the back-off. Returns why not all was uploaded; empty if it was."""
        with self._changed:
            ticket, failures, self._hurry = self._tickets, self._failures, bool(self._queue)
            self._changed.notify_all()
            while next(iter(self._queue.values()), ticket + 1) <= ticket:
                if self._failures > failures:
                    return f"the shared tier is away: {self._link.problem}"
                self._changed.wait()
            dropped, self._dropped = self._dropped, 0
        return f"{dropped} puts could not be uploaded" if dropped else ""

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._working:
            yield

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def _run(self) -> None:
        while not self._stopping:
            with self._changed:
                if not self._queue or (self._link.is_resting and not self._hurry):
                    self._changed.wait(0.25 if self._queue else None)
                    continue
                key, self._hurry = next(iter(self._queue)), False
            failed = dropped = False
            try:
                with self._working:
                    self._upload(key)
                self._link.worked()
            except Unavailable as error:
                self._link.failed(str(error))
                failed = True
            except (Interrupted, Damage):
                dropped = True
            except Exception:
                log.exception("an upload failed")
                dropped = True
            with self._changed:
                self._failures += failed
                self._dropped += dropped
                if not failed:
                    self._queue.pop(key, None)
                self._changed.notify_all()

    def _upload(self, key: bytes) -> None:
        tree = self._tiers.tree()
        checkpoint = tree.find(key)
        prompt = prompt_of(tree, checkpoint) if checkpoint else None
        if prompt is None or not prompt.longest(prompt.length, prompt.length):
            return  # Evicted or thinned since.
        folder = names.chain_folder(prompt.chain)
        records = list({use.record.key: use.record for use in prompt.uses(prompt.length)[0]}.values())
        lacking = list(self._link.requests.map(lambda record: self._lacks(folder, record), records))
        rows = [r for r, lacks in zip(records, lacking, strict=True) if lacks and r.kind != Kind.CHECKPOINT]
        for start in range(0, len(rows), 4 * _AT_ONCE):
            sent = [self._senders.submit(self._send, folder, r) for r in rows[start : start + 4 * _AT_ONCE]]
            wait(sent)
            for future in sent:
                future.result()
        self._tiers.ram.touch([record.key for record in records] if rows else [])  # Tails first again.
        # Last, so that no reader meets a checkpoint without its rows.
        if records[-1].kind == Kind.CHECKPOINT:
            if lacking[-1]:
                self._send(folder, records[-1])
            self._mark(folder, prompt, records[-1])

    def _mark(self, folder: str, prompt: Prompt, checkpoint: Record) -> None:
        geometry = prompt.chain.geometry
        if geometry.stateful or geometry.windows:
            self._link.bucket.write_empty(names.mark_path(folder, prompt.anchor, cell_of(prompt.length), checkpoint))

    def _lacks(self, folder: str, record: Record) -> bool:
        if self._link.remembers(record.key):
            return False
        path = names.record_path(folder, record)
        modified = self._link.bucket.modified(path)
        if modified is None or self._evicted.hides(path, modified):
            return True
        self._link.remember(record.key)
        return False

    def _send(self, folder: str, record: Record) -> None:
        path, bucket = names.record_path(folder, record), self._link.bucket
        with closing(Reading(self._tiers, [Use.whole(record)], self._loaders).windows()) as windows:
            slot = next(filter(None, windows))[0][1] if record.size else ()
            self._link.bytes_uploaded += bucket.write(path, record, chunks(slot))
        self._link.remember(record.key)
