"""Keeps the daemon told of a server's running requests."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import MAX_REPORTED_REQUESTS
from kvstore_client.transport.connection import Connection
from kvstore_client.transport.reporter import send_report

_SECONDS_BETWEEN_REPORTS = 0.5


@contextmanager
def reporting_requests(
    connection: Connection, describe: Callable[[], list[pb.RunningRequest]], loaded_model: Callable[[], str]
) -> Iterator[None]:
    """Reports what `describe` returns twice a second, until the body ends. An idle server says so once.

    It has a thread of its own, since the model's may spend minutes in one step. A report that is lost needs no
    repair: the next replaces it, and the daemon forgets one that is not repeated.
    """
    has_ended = threading.Event()

    def run() -> None:
        had_requests = False
        while not has_ended.wait(_SECONDS_BETWEEN_REPORTS):
            requests = describe()
            if requests or had_requests:
                running = pb.RunningRequests(
                    requests=requests[:MAX_REPORTED_REQUESTS], left_out=len(requests[MAX_REPORTED_REQUESTS:])
                )
                model = pb.Model(name=loaded_model())
                send_report(connection, pb.ReportRequest(model=model, running=running))
            had_requests = bool(requests)

    thread = threading.Thread(target=run, name="kvstore-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
