"""Daemons that share one prefix of SeaweedFS."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from caches import plain
from harness import InProcess
from kvstore.shared import names
from kvstore.shared.prefix import SharedConfig

ONE_SEAWEED = pytest.mark.xdist_group("seaweed")
"""Keeps a module's tests on the worker that has SeaweedFS running."""
PLAIN = pytest.mark.parametrize("team", ["none"], ids=["plain"], indirect=True)
ENCRYPTED_AND_PLAIN = pytest.mark.parametrize("team", [None, "none"], ids=["encrypted", "plain"], indirect=True)


def await_next_second():
    """Objects have times in whole seconds."""
    time.sleep(1.01 - time.time() % 1)


class Team:
    """Starts daemons with empty directories. They have one config folder, and so the key that the first makes."""

    def __init__(self, weed, start_daemon, key=None):
        self.url, self._weed, self._start, self._key = weed.new_url(), weed, start_daemon, key
        self.is_encrypted = key != "none"
        self.raw = weed.raw(self.url)
        self.config = SharedConfig(self.url, Path(os.environ["KVSTORE_CONFIG"]).parent, key)
        self.cleanups = ExitStack()

    def join(self, *flags, **variables):
        ours = ["--shared", self.url, *(["--shared-key", self._key] if self._key else [])]
        return self._start(*ours, *flags, env=self._weed.env | variables)

    def join_in_process(self, config=None):
        site = InProcess(shared=config or self.config)
        self.cleanups.callback(site.remove)
        return site

    def paths(self):
        return sorted(item["path"] for item in self.raw.list().collect())

    def read(self, path):
        return bytes(self.raw.get(path).bytes())

    def objects(self, kind=None):
        found = map(names.ObjectName.parse, self.paths())
        return sorted((n for n in found if n and kind in (None, n.kind)), key=lambda name: name.end)

    def upload(self, tokens, make=plain, lengths=()):
        daemon = self.join()
        for length in (*lengths, len(tokens)):
            daemon.store().put(tokens[:length], make(tokens[:length]))
        assert daemon.flush()
        return daemon
