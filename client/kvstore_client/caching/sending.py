"""Sends one conversation's snapshots on the saver's thread, and keeps count of what the daemon has."""

from concurrent.futures import Future, wait
from typing import NamedTuple

from kvstore_client.caching.checkpoints import Checkpoint
from kvstore_client.caching.scope import Scope
from kvstore_client.results import Saved
from kvstore_client.tensors.snapshot import Snapshot
from kvstore_client.tensors.transfer import RowsMissing
from kvstore_client.tokens import Tokens


class Save(NamedTuple):
    """Holds what one Put sends: some rows, and perhaps the checkpoint that they end in."""

    ids: Tokens
    snapshot: Snapshot
    checkpoint: Checkpoint | None


class Sender:
    """Submits saves and records their outcome. The saver's thread writes its fields while it `is_busy`."""

    def __init__(self, scope: Scope, stored_rows: int) -> None:
        self._scope = scope
        self.stored_rows = stored_rows
        """Leading tokens whose rows the daemon had when it was last heard from."""
        self.has_failed = False
        self.latest: Future[Saved] | None = None
        self._sent_bytes = 0
        self._went_back = False

    @property
    def is_busy(self) -> bool:
        return self.latest is not None and not self.latest.done()

    def wait(self, timeout: float | None = None) -> None:
        """Blocks until the submitted saves have finished or the timeout has passed."""
        if self.latest:
            wait([self.latest], timeout)

    def submit(self, saves: list[Save]) -> Future[Saved]:
        """Queues saves of one cache, which are sent in order."""
        held_bytes = max(save.snapshot.held_bytes for save in saves)
        self.latest = self._scope.link.saver.submit(lambda: self._send(saves), held_bytes, self._scope.is_ahead)
        return self.latest

    def _send(self, saves: list[Save]) -> Saved:
        saved = Saved(self.stored_rows, 0, None)
        for ids, snapshot, checkpoint in saves:
            if checkpoint and checkpoint.state is None:
                continue  # An earlier save, which was under way when this one was made, has sent it.
            try:
                saved = self._scope.send_unless_evicted(ids, snapshot)
            except RowsMissing as missing:
                # The daemon has restarted or evicted. Go back once: it may have no room to keep what it is sent.
                self.stored_rows, self.has_failed, self._went_back = missing.length, self._went_back, True
                return Saved(missing.length, 0, str(missing))
            except Exception:
                self.has_failed = True
                raise
            if not saved:
                self.has_failed = True
                return saved
            self.stored_rows = max(self.stored_rows, saved.length)
            self._sent_bytes += saved.sent_bytes
            if checkpoint:
                checkpoint.state = None
        return Saved(saved.length, self._sent_bytes, None)
