"""A server whose pace the test sets, for requests that must come at one moment of its work."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import until
from servers import Server

# The test and the server leave each other notes in a folder.
_PACED = """
import logging, pathlib, sys, time
from kvstore_client.cli.main import main
from kvstore_client.runtime.ahead import IdleWorker
notes, before_step = pathlib.Path(sys.argv.pop(1)), IdleWorker.before_step

def hold_or_go_on(worker, is_idle):
    length = worker._seq.length if worker._seq else 0
    is_held = any(length >= int(note.suffix[1:]) for note in notes.glob("hold.*"))
    before_step(worker, is_idle and not is_held)
    if is_idle and (is_held or not (worker.has_job or worker._next_job())):
        (notes / "idle").touch()

def pause_after_a_step(record):
    if "progress" in str(record.msg) and (notes / "slow").exists():
        time.sleep(0.1)
    return True

IdleWorker.before_step = hold_or_go_on
logging.getLogger("kvstore_client").addFilter(pause_after_a_step)
main()
"""


class PacedServer(Server):
    def __init__(self, *arguments, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._notes = Path(self._folder.name)
        self.PROGRAM = (sys.executable, "-c", _PACED, self._notes)
        super().__init__(*arguments, **options)

    def slow_down(self):
        """Makes each step of a prefill take a tenth of a second."""
        (self._notes / "slow").touch()

    @contextmanager
    def holding_work_ahead(self, length):
        """Pauses each job once its cache has that length."""
        note = self._notes / f"hold.{length}"
        note.touch()
        try:
            yield
        finally:
            note.unlink()

    def await_idle(self):
        """Returns once it has no request, and its work ahead is done or held."""
        (self._notes / "idle").unlink(missing_ok=True)
        until((self._notes / "idle").exists)

    def __exit__(self, *_):
        super().__exit__()
        self._folder.cleanup()
