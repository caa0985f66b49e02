"""The daemon's process, and the workers that it has heard from."""

import importlib.metadata
import os
import socket
import threading
import time

import psutil

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.options import Options

_MAX_WORKERS = 256
_MAX_CHARS = 256
_REMOTE_WORKER_SECONDS = 600


def _as_text(value: object) -> str:
    """Returns a value as valid text, since a path may hold bytes that are not."""
    return os.fsencode(str(value)).decode(errors="replace")


class Status:
    """Keeps the facts about the process, and the workers that it has heard from.

    `_lock` guards the workers, of which the latest is last.
    """

    def __init__(self, options: Options) -> None:
        self._process = pb.StatusResponse(
            pid=os.getpid(),
            version=importlib.metadata.version("mlx-kvstore"),
            directory=_as_text(options.dir),
            addresses=map(_as_text, options.listen),
            log_file=_as_text(options.log_file or ""),
        )
        self._lock = threading.Lock()
        self._workers: dict[tuple[str, int], pb.StatusResponse.Seen] = {}

    def note_worker(self, worker: pb.Worker, model: pb.Model) -> None:
        """Records that a worker has called for a model just now. One without a pid is ignored."""
        if not worker.pid:
            return
        worker = pb.Worker(pid=worker.pid, host=worker.host[:_MAX_CHARS], program=worker.program[:_MAX_CHARS])
        seen = pb.StatusResponse.Seen(worker=worker, model=(model.name or model.id)[:_MAX_CHARS], last_seen=time.time())
        with self._lock:
            self._workers.pop((worker.host, worker.pid), None)
            self._workers[worker.host, worker.pid] = seen
            if len(self._workers) > _MAX_WORKERS:
                del self._workers[next(iter(self._workers))]

    def describe(self) -> pb.StatusResponse:
        """Returns the process and its workers, latest first.

        A worker on this machine counts while it runs, and any other for some minutes after its last call.
        """
        response = pb.StatusResponse(host=socket.gethostname())  # A Mac's changes with its network.
        response.MergeFrom(self._process)
        with self._lock:
            workers = list(reversed(self._workers.values()))
        for seen in workers:
            if seen.worker.host == response.host:
                is_there = seen.worker.pid < 2**31 and psutil.pid_exists(seen.worker.pid)
            else:
                is_there = time.time() < seen.last_seen + _REMOTE_WORKER_SECONDS
            if is_there:
                response.workers.append(seen)
        return response
