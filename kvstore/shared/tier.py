"""The shared tier as the store sees it. It never makes things worse: whatever fails here is a miss."""

from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress

from kvstore.admin.catalog import Selection
from kvstore.engine.tiers import LocalTiers
from kvstore.format.records import Kind, cell_of, model_id, scope_key
from kvstore.matching.planner import Question, chains_of
from kvstore.matching.prompt import Prompt
from kvstore.retention.pruning import own_records, prompt_of
from kvstore.shared import names
from kvstore.shared.bucket import Bucket
from kvstore.shared.discovery import Discovery, Exploration
from kvstore.shared.evicted import Evicted
from kvstore.shared.link import Link
from kvstore.shared.uploads import Uploads
from kvstore.ssd.directory import Directory
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable

_LOOKUP_SECONDS = 1.5


def _folder(selection: Selection | None) -> str:
    if selection is None:
        return names.TOP
    if selection.model is not None:
        return names.scope_folder(model_id(selection.model), scope_key(selection.model))
    chain = selection.chains[0]
    return names.chain_folder(chain) if selection.tokens else f"{names.TOP}/{chain.model_id}"


class SharedTier:
    def __init__(self, url: str, tiers: LocalTiers, loaders: Executor) -> None:
        self._link, self._tiers = Link(Bucket(url)), tiers
        self._searches = ThreadPoolExecutor(8, "kvstore-discover")
        self._directory: Directory | None = None
        self.evicted = Evicted()
        self.uploads = Uploads(self._link, self.evicted, tiers, loaders)

    def attach(self, directory: Directory) -> None:
        self._directory = directory
        self.evicted.attach(directory)
        for key in directory.read_note("uploads") or ():
            self.uploads.offer(key)

    def close(self) -> None:
        self.uploads.stop()
        if self._directory:
            with suppress(OSError):
                self._directory.write_note("uploads", self.uploads.pending())

    def discover(self, question: Question) -> Discovery | None:
        if self._link.is_resting:
            return None
        scope = scope_key(question.model)
        folder = names.scope_folder(model_id(question.model), scope)
        search = self._searches.submit(Discovery(self._link, self.evicted, self._tiers, folder).search, question, scope)
        try:
            found = search.result(_LOOKUP_SECONDS)
        except (TimeoutError, Unavailable) as error:
            search.cancel()
            self._link.failed(str(error) or f"a lookup took more than {_LOOKUP_SECONDS} seconds")
            return None
        if not self.uploads.pending():  # Reads can work while writes do not.
            self._link.worked()
        return found

    def hide(self, selection: Selection | None) -> None:
        """Keeps a whole model, or everything, from coming back."""
        self.evicted.add_folder(_folder(selection))

    def save_evictions(self) -> None:
        self.evicted.save()
        self._link.forget_all()

    def delete(self, selection: Selection | None) -> int:
        """Deletes from the bucket, and returns the number of objects. Raises Unavailable."""
        bucket, folder = self._link.bucket, _folder(selection)
        if selection is None or not selection.tokens:
            paths = [item.name.path for item in sorted(bucket.listing(folder), key=lambda item: -item.name.end)]
        else:
            paths = [path for path in self._own_paths(folder, selection) if bucket.modified(path) is not None]
        bucket.delete(paths)
        return len(paths)

    def _own_paths(self, folder: str, selection: Selection) -> list[str]:
        remote = Exploration(self._link, Evicted(), self._tiers, folder)
        chains = selection.chains if selection.model is None else list(chains_of(remote.tree, selection.model))
        paths = []
        for chain in chains:
            remote.add_blocks(chain, selection.tokens)
            for record in own_records(Prompt(remote.tree, chain, selection.tokens)):
                if record.kind == Kind.CHECKPOINT and (prompt := prompt_of(remote.tree, record)):
                    paths.append(names.mark_path(folder, prompt.anchor, cell_of(record.end), record))
                paths.append(names.record_path(folder, record))
        return paths

    def report(self, stats: pb.StatsResponse) -> None:
        link, shared = self._link, stats.shared
        shared.url, shared.problem, shared.errors = link.bucket.url, link.problem, link.errors
        shared.bytes_uploaded, shared.bytes_downloaded = link.bytes_uploaded, link.bytes_downloaded
        shared.pending_uploads = len(self.uploads.pending())
        stats.damaged += link.damaged
