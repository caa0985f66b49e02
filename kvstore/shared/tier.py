"""The shared tier, as the rest of the store sees it. It never makes things worse: whatever fails here is a miss."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

from kvstore.format.interfaces import Metadata
from kvstore.format.records import Kind, Record, cell_of, model_id, scope_key
from kvstore.matching.planner import ValidatedQuery
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import Tree
from kvstore.shared import names
from kvstore.shared.connection import BucketConnection, LocalStore
from kvstore.shared.discovery import Discovery, Exploration
from kvstore.shared.prefix import Prefix, SharedConfig
from kvstore.shared.tombstones import Tombstones
from kvstore.shared.uploads import Uploads
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable

_LOOKUP_SECONDS = 1.5
_POLL_SECONDS = 0.5


class SharedTier:
    """Uploads prompts to a bucket that several daemons share, and finds theirs in it. It is safe for threads."""

    def __init__(self, config: SharedConfig, local: LocalStore) -> None:
        self._connection, self._local = BucketConnection(Prefix(config)), local
        self._searches = ThreadPoolExecutor(8, "kvstore-discover")
        self._metadata: Metadata | None = None
        self._tombstones, self._saving = Tombstones(), threading.Lock()
        self._uploads = Uploads(self._connection, self._tombstones, local)
        self._has_tried, self._closing = threading.Event(), threading.Event()

    def start(self) -> None:
        """Opens the prefix in the background. It waits a moment, so that the first status can tell how that went."""
        threading.Thread(target=self._keep_opening, name="kvstore-open-prefix", daemon=True).start()
        self._has_tried.wait(_LOOKUP_SECONDS)

    def _keep_opening(self) -> None:
        """Tries until the prefix is open, so that a key which is copied here takes effect without a restart."""
        connection = self._connection
        while connection.prefix.objects is None:
            if not connection.is_backing_off:
                try:
                    connection.prefix.open()
                    connection.worked()
                except Unavailable as error:
                    connection.failed(str(error))
            self._has_tried.set()
            if self._closing.wait(_POLL_SECONDS):
                return
        self._has_tried.set()

    def attach(self, metadata: Metadata | None) -> None:
        """Takes up the tombstones and pending uploads of an SSD tier that has been opened. None, when it is closed."""
        self._metadata = metadata
        if metadata:
            self._tombstones.load(metadata)
            for key in metadata.read_metadata("uploads") or ():
                self._uploads.offer(key)

    def close(self) -> None:
        """Stops uploading, and saves what is pending for the next start."""
        self._closing.set()
        self._uploads.stop()
        self._save_pending()

    def _save_pending(self) -> None:
        """Saves the keys of the pending uploads, so that the next start takes them up."""
        if metadata := self._metadata:
            with self._saving, suppress(OSError):
                metadata.write_metadata("uploads", self._uploads.pending())

    def discover(self, query: ValidatedQuery) -> Discovery | None:
        """Returns what the bucket has for a query, or None if it is away or takes too long."""
        if self._connection.is_backing_off:
            return None
        scope = scope_key(query.model)
        discovery = Discovery(
            self._connection, self._tombstones, self._local, names.scope_folder(model_id(query.model), scope)
        )
        search = self._searches.submit(discovery.search, query, scope)
        try:
            found = search.result(_LOOKUP_SECONDS)
        except (TimeoutError, Unavailable) as error:
            search.cancel()
            self._connection.failed(str(error) or f"a lookup took more than {_LOOKUP_SECONDS} seconds")
            return None
        if not self._uploads.count():  # Reads can work while writes do not.
            self._connection.worked()
        return found

    def offer(self, checkpoint: bytes) -> None:
        """Queues the upload of the prompt that ends with that checkpoint or block."""
        self._uploads.offer(checkpoint)

    def flush(self) -> str | None:
        """Waits until all that was offered so far is in the bucket. Returns None if it is, and else why not."""
        if problem := self._uploads.flush():
            self._save_pending()
        return problem

    def paused(self) -> AbstractContextManager[object]:
        """Returns a context in which no upload runs."""
        return self._uploads.paused()

    # ---- Evicting ----

    def hide_folder(self, folder: str) -> None:
        """Keeps a whole model, or everything, from coming back."""
        self._tombstones.add_folder(folder)

    def hide_record(self, folder: str, record: Record) -> None:
        """Keeps one evicted record from coming back from the bucket."""
        self._tombstones.add_record(folder, record)

    def save_evictions(self) -> None:
        """Saves the tombstones, so that they outlast a restart."""
        self._connection.forget_all()
        self._tombstones.save(self._metadata)

    def explore(self, folder: str) -> Exploration:
        """Returns a view of a folder that shows every sibling and ignores tombstones, for an eviction."""
        return Exploration(self._connection, Tombstones(), self._local, folder)

    def model_ids(self) -> list[str]:
        """Returns the short ids of all the models in the bucket. Raises Unavailable."""
        return self._connection.objects.model_ids()

    def delete_folder(self, folder: str) -> int:
        """Deletes all below a folder, tails first, and returns the number of objects. Raises Unavailable."""
        listing = sorted(self._connection.objects.listing(folder), key=lambda item: -item.name.end)
        self._connection.objects.delete([item.name for item in listing])
        return len(listing)

    def delete_records(self, folder: str, tree: Tree, records: Sequence[Record]) -> int:
        """Deletes records and their checkpoints' marks, and returns the number of objects. Raises Unavailable."""
        paths = []
        for record in records:
            if record.kind == Kind.CHECKPOINT and (prompt := prompt_of(tree, record)):
                paths.append(names.mark_path(folder, prompt.anchor, cell_of(record.end), record))
            paths.append(names.record_path(folder, record))
        objects = self._connection.objects
        present = [objects.name_at(path) for path in paths if objects.modified(path) is not None]
        objects.delete(present)
        return len(present)

    def report(self, stats: pb.StatsResponse) -> None:
        """Adds the bucket's health, encryption, traffic and pending uploads to the stats."""
        connection, prefix, shared = self._connection, self._connection.prefix, stats.shared
        shared.url, shared.problem, shared.errors = prefix.url, connection.problem, connection.errors
        shared.bytes_uploaded, shared.bytes_downloaded = connection.bytes_uploaded, connection.bytes_downloaded
        shared.pending_uploads = self._uploads.count()
        if prefix.objects:
            shared.encrypted = prefix.objects.is_encrypted
        if shared.encrypted and prefix.key_file:
            shared.key_file = str(prefix.key_file.path)
        stats.damaged += connection.damaged
