"""The shared tier, as the rest of the store sees it. It never makes things worse: whatever fails here is a miss."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

from kvstore.format.interfaces import Notes
from kvstore.format.records import Kind, Record, cell_of, model_id, scope_key
from kvstore.matching.planner import Question
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import Tree
from kvstore.shared import names
from kvstore.shared.bucket import Bucket
from kvstore.shared.discovery import Discovery, Exploration
from kvstore.shared.evicted import Evicted
from kvstore.shared.link import Link, Local
from kvstore.shared.uploads import Uploads
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable

_LOOKUP_SECONDS = 1.5


class SharedTier:
    """A bucket that several daemons put to and get from. Safe for threads; `Link` and `Uploads` each have a lock."""

    def __init__(self, url: str, local: Local) -> None:
        self._link, self._local = Link(Bucket(url)), local
        self._searches = ThreadPoolExecutor(8, "kvstore-discover")
        self._notes: Notes | None = None
        self._evicted, self._saving = Evicted(), threading.Lock()
        self._uploads = Uploads(self._link, self._evicted, local)

    def attach(self, notes: Notes | None) -> None:
        """For an SSD tier that has been opened; None, when it is closed."""
        self._notes = notes
        if notes:
            self._evicted.load(notes)
            for key in notes.read_note("uploads") or ():
                self._uploads.offer(key)

    def close(self) -> None:
        self._uploads.stop()
        self._save_pending()

    def _save_pending(self) -> None:
        """So that the next start takes them up."""
        if notes := self._notes:
            with self._saving, suppress(OSError):
                notes.write_note("uploads", self._uploads.pending())

    def discover(self, question: Question) -> Discovery | None:
        if self._link.is_resting:
            return None
        scope = scope_key(question.model)
        discovery = Discovery(
            self._link, self._evicted, self._local, names.scope_folder(model_id(question.model), scope)
        )
        search = self._searches.submit(discovery.search, question, scope)
        try:
            found = search.result(_LOOKUP_SECONDS)
        except (TimeoutError, Unavailable) as error:
            search.cancel()
            self._link.failed(str(error) or f"a lookup took more than {_LOOKUP_SECONDS} seconds")
            return None
        if not self._uploads.count():  # Reads can work while writes do not.
            self._link.worked()
        return found

    def offer(self, checkpoint: bytes) -> None:
        """Uploads the prompt that ends with that checkpoint or block."""
        self._uploads.offer(checkpoint)

    def flush(self) -> str | None:
        """Why not all that was offered so far is in the bucket; None if it is."""
        if problem := self._uploads.flush():
            self._save_pending()
        return problem

    def paused(self) -> AbstractContextManager[object]:
        """No upload runs meanwhile."""
        return self._uploads.paused()

    # ---- Evicting ----

    def hide_folder(self, folder: str) -> None:
        """Keeps a whole model, or everything, from coming back."""
        self._evicted.add_folder(folder)

    def hide_record(self, folder: str, record: Record) -> None:
        self._evicted.add_record(folder, record)

    def save_evictions(self) -> None:
        self._link.forget_all()
        self._evicted.save(self._notes)

    def explore(self, folder: str) -> Exploration:
        return Exploration(self._link, Evicted(), self._local, folder)

    def model_ids(self) -> list[str]:
        """Of all that the bucket has. Raises Unavailable."""
        return [name for name in self._link.bucket.folders(names.TOP) if names.MODEL_ID.fullmatch(name)]

    def delete_folder(self, folder: str) -> int:
        """Returns the number of objects. Raises Unavailable."""
        listing = sorted(self._link.bucket.listing(folder), key=lambda item: -item.name.end)
        self._link.bucket.delete([item.name.path for item in listing])
        return len(listing)

    def delete_records(self, folder: str, tree: Tree, records: Sequence[Record]) -> int:
        """Likewise, with the marks of the checkpoints among them."""
        paths = []
        for record in records:
            if record.kind == Kind.CHECKPOINT and (prompt := prompt_of(tree, record)):
                paths.append(names.mark_path(folder, prompt.anchor, cell_of(record.end), record))
            paths.append(names.record_path(folder, record))
        present = [path for path in paths if self._link.bucket.modified(path) is not None]
        self._link.bucket.delete(present)
        return len(present)

    def report(self, stats: pb.StatsResponse) -> None:
        link, shared = self._link, stats.shared
        shared.url, shared.problem, shared.errors = link.bucket.url, link.problem, link.errors
        shared.bytes_uploaded, shared.bytes_downloaded = link.bytes_uploaded, link.bytes_downloaded
        shared.pending_uploads = self._uploads.count()
        stats.damaged += link.damaged
