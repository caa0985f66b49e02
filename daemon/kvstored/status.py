"""The daemon's process, the workers that it has heard from, and their running requests."""

import importlib.metadata
import math
import os
import socket
import threading
import time
from dataclasses import dataclass

import psutil

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MAX_REPORTED_REQUESTS
from kvstore.wire.options import Options

_MAX_WORKERS = 256
_MAX_CHARS = 256
_REMOTE_WORKER_SECONDS = 600
_REQUESTS_HOLD_SECONDS = 5


def _as_text(value: object) -> str:
    """Returns a value as valid text, since a path may hold bytes that are not."""
    return os.fsencode(str(value)).decode(errors="replace")


def _is_running(pid: int) -> bool:
    """Returns False for a process that has ended, even if its parent has yet to collect it."""
    try:
        return pid < 2**31 and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.AccessDenied:
        return True
    except psutil.NoSuchProcess:
        return False


@dataclass
class _KnownWorker:
    seen: pb.StatusResponse.Seen
    running: pb.RunningRequests | None = None
    reported_at: float = 0.0

    def message(self) -> pb.StatusResponse.Seen:
        age = time.monotonic() - self.reported_at
        seen = pb.StatusResponse.Seen(running=self.running if age < _REQUESTS_HOLD_SECONDS else None)
        seen.MergeFrom(self.seen)
        for request in seen.running.requests:
            request.seconds += age
        return seen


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
        self._workers: dict[tuple[str, int], _KnownWorker] = {}

    def note_worker(self, worker: pb.Worker, model: pb.Model) -> None:
        """Records that a worker has called for a model just now. One without a pid is ignored."""
        if not worker.pid:
            return
        worker = pb.Worker(pid=worker.pid, host=worker.host[:_MAX_CHARS], program=worker.program[:_MAX_CHARS])
        seen = pb.StatusResponse.Seen(worker=worker, model=(model.name or model.id)[:_MAX_CHARS], last_seen=time.time())
        with self._lock:
            known = self._workers.pop((worker.host, worker.pid), None) or _KnownWorker(seen)
            known.seen, self._workers[worker.host, worker.pid] = seen, known
            if len(self._workers) > _MAX_WORKERS:
                del self._workers[next(iter(self._workers))]

    def note_requests(self, worker: pb.Worker, running: pb.RunningRequests) -> None:
        """Replaces the requests of a worker that has been noted. They are forgotten unless it repeats them."""
        kept = pb.RunningRequests(
            requests=running.requests[:MAX_REPORTED_REQUESTS],
            left_out=running.left_out + max(len(running.requests) - MAX_REPORTED_REQUESTS, 0),
        )
        kept.DiscardUnknownFields()
        for request in kept.requests:
            if request.state not in pb.RunningRequest.State.values() or not 0 <= request.seconds < math.inf:
                raise InvalidInput("a running request needs a known state, and seconds that are 0 or more")
            request.model = request.model[:_MAX_CHARS]
        kept = pb.RunningRequests.FromString(kept.SerializeToString())  # A message keeps the memory of what it held.
        with self._lock:
            if known := self._workers.get((worker.host[:_MAX_CHARS], worker.pid)):
                known.running, known.reported_at = kept, time.monotonic()

    def describe(self) -> pb.StatusResponse:
        """Returns the process and its workers, latest first.

        A worker on this machine counts while it runs, and any other for some minutes after its last call.
        """
        response = pb.StatusResponse(host=socket.gethostname())  # A Mac's changes with its network.
        response.MergeFrom(self._process)
        with self._lock:
            workers = [known.message() for known in reversed(self._workers.values())]
        for seen in workers:
            if seen.worker.host == response.host:
                is_there = _is_running(seen.worker.pid)
            else:
                is_there = time.time() < seen.last_seen + _REMOTE_WORKER_SECONDS
            if is_there:
                response.workers.append(seen)
        return response
