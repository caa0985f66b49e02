"""A store that release 0.2.0.dev0 wrote, over several turns and an eviction."""

from caches import assert_hit
from released_store import EVICTED, LENGTHS, MAKERS, SALTS
from remains import remains


def assert_whole(daemon, salts=SALTS):
    client = daemon.client()
    for name, make in MAKERS.items():
        for salt in salts:
            for tokens in (SALTS[salt][:length] for length in LENGTHS):
                assert_hit(client.for_id(name, salt=salt), tokens, make(tokens))
    assert daemon.check() == []


def test_a_store_with_a_past_opens_whole(unpack):
    unpacked = unpack("store-b0e0f55.tar.gz")
    assert_whole(unpacked.start())


def test_an_evict_clears_what_that_release_left_behind(unpack):
    unpacked = unpack("store-b0e0f55.tar.gz")
    assert remains(unpacked.dir, EVICTED)
    done = unpacked.start().cli("evict", "--salt", "alice")
    assert done.returncode == 1 and "without their tenant" in done.stderr  # Its other salt cannot be recognized.
    for tokens in (SALTS["alice"], EVICTED):
        assert remains(unpacked.dir, tokens) == set()
    assert_whole(unpacked, [None, "alice\nchat"])
    assert [unpacked.cli("evict", "--salt", salt).returncode for salt in ("alice\nchat", "alice")] == [0, 0]
