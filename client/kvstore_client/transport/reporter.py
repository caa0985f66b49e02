"""Tells the daemon what only this worker knows, off the path of its requests."""

import atexit
import os
import threading
import weakref

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore_client.transport.connection import Connection, this_worker
from kvstore_client.transport.errors import Refused, TimedOut

_MAX_MODELS = 64
_MAX_UNSENT_MISSES = 100
_SUMS = ("tokens_asked", "tokens_reused", "tokens_live", "restore_seconds", "tokens_ahead", "tokens_ahead_used")
_reporters: "weakref.WeakSet[Reporter]" = weakref.WeakSet()


def send_report(connection: Connection, report: pb.ReportRequest) -> bool:
    """Sends a report as this worker's, and returns False if it should be sent again later. It logs nothing."""
    report.worker.CopyFrom(this_worker())
    try:
        connection.call_quietly(lambda stub: stub.Report, report)
    except (TimedOut, Refused, InvalidInput):  # A late one may have been counted.
        pass
    except Unavailable:
        return False
    return True


class Reporter:
    """Sums this worker's usage by model, and sends it to the daemon on a background thread.

    What the daemon was not there for goes with the next report.

    `_lock` guards the sums and the thread.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._reset()
        _reporters.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._unsent: dict[str, pb.ReportRequest] = {}
        self._thread: threading.Thread | None = None

    def note_prompt(self, model: pb.Model, asked: int, reused: int, was_live: bool, seconds: float) -> None:
        """Queues a report of how many of a prompt's tokens were reused, and how long the restore took."""
        self._send_soon(
            pb.ReportRequest(
                model=model,
                tokens_asked=asked,
                tokens_reused=reused,
                tokens_live=reused if was_live else 0,
                restore_seconds=seconds if reused else 0,
            )
        )

    def note_prefill(self, model: pb.Model, num_tokens: int, seconds: float, is_early: bool) -> None:
        """Queues a report of how long some tokens took to prefill, early or late in a prompt."""
        step = pb.ReportRequest.Prefill(tokens=num_tokens, seconds=seconds)
        self._send_soon(
            pb.ReportRequest(model=model, early=step) if is_early else pb.ReportRequest(model=model, late=step)
        )

    def note_work_ahead(self, model: pb.Model, computed: int = 0, used: int = 0) -> None:
        """Queues a report of tokens that were computed ahead, or of such tokens that a request has reused."""
        self._send_soon(pb.ReportRequest(model=model, tokens_ahead=computed, tokens_ahead_used=used))

    def note_not_ready(self, model: pb.Model, asked: int, reused: int, lost: int) -> None:
        """Queues a report of a prompt that waited for tokens which work ahead had yet to reach."""
        miss = pb.ReportRequest.NotReady(asked=asked, restored=reused, lost=lost)
        self._send_soon(pb.ReportRequest(model=model, not_ready=[miss]))

    def _add(self, report: pb.ReportRequest) -> None:
        if earlier := self._unsent.pop(report.model.id, None):
            for name in _SUMS:
                setattr(report, name, getattr(report, name) + getattr(earlier, name))
            for total, part in ((report.early, earlier.early), (report.late, earlier.late)):
                total.tokens, total.seconds = total.tokens + part.tokens, total.seconds + part.seconds
            misses = [*earlier.not_ready, *report.not_ready][-_MAX_UNSENT_MISSES:]
            del report.not_ready[:]
            report.not_ready.extend(misses)
        self._unsent[report.model.id] = report
        if len(self._unsent) > _MAX_MODELS:
            del self._unsent[next(iter(self._unsent))]

    def _send_soon(self, report: pb.ReportRequest) -> None:
        with self._lock:
            self._add(report)
            self._start()

    def _start(self) -> None:
        if self._unsent and self._thread is None:
            self._thread = threading.Thread(target=self._run, name="kvstore-reporter", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._unsent:
                    self._thread = None
                    return
                report = self._unsent.pop(next(iter(self._unsent)))
            if not send_report(self._connection, report):
                with self._lock:
                    self._add(report)
                    self._thread = None
                return

    def drain(self) -> None:
        """Tries once more to send the unsent reports, and waits for that."""
        with self._lock:
            self._start()
        self.wait()

    def wait(self) -> None:
        """Waits for the sending thread to finish, without starting one."""
        if thread := self._thread:
            thread.join()


def _wait_for_all() -> None:
    for reporter in list(_reporters):
        reporter.wait()


def _after_fork() -> None:
    for reporter in _reporters:
        reporter._reset()


atexit.register(_wait_for_all)
os.register_at_fork(after_in_child=_after_fork)
