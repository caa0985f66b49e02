"""A store that release 0.1.0 wrote, over several turns and an eviction."""

import tarfile

import pytest

from caches import assert_hit
from harness import TESTS, Daemon
from released_store import LENGTHS, MAKERS, SALTS


@pytest.fixture
def unpacked():
    daemon = Daemon()
    with tarfile.open(TESTS / "data/store-0.1.0.tar.gz") as tar:
        tar.extractall(daemon.folder, filter="data")
    yield daemon
    daemon.remove()


def assert_whole(daemon, salts=SALTS):
    client = daemon.client()
    for name, make in MAKERS.items():
        for salt in salts:
            for tokens in (SALTS[salt][:length] for length in LENGTHS):
                assert_hit(client.for_id(name, salt=salt), tokens, make(tokens))
    assert daemon.check() == []


def test_a_store_with_a_past_opens_whole(unpacked):
    assert_whole(unpacked.start())
