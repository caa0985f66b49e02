"""What the first release stored opens whole."""

import tarfile

import pytest

import released
from caches import assert_hit
from harness import TESTS
from team import ONE_SEAWEED


def assert_whole(daemon, tier):
    for name, make in released.MAKERS.items():
        for length in released.LENGTHS:
            tokens = released.TOKENS[:length]
            store = daemon.client().for_id(name, salt="salt")
            assert_hit(store, tokens, make(tokens), tier)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_store_of_format_1(unpack, has_index):
    unpacked = unpack("format-1.tar.gz")
    for path in () if has_index else unpacked.dir.glob("index-*"):
        path.unlink()
    for _ in range(2):
        unpacked.start()
        assert_whole(unpacked, "ssd")
        assert sorted(model["name"] for model in unpacked.stats()["models"]) == sorted(released.MAKERS)
        assert [prompt.pinned for prompt in unpacked.client().link.list(released.PINNED).prompts] == [True]
        assert unpacked.check() == []
        unpacked.stop()


@ONE_SEAWEED
@pytest.mark.parametrize("archive", ["format-1.tar.gz", "bucket-b0e0f55.tar.gz"])
def test_a_bucket_of_format_1(weed, start_daemon, archive):
    url = weed.new_url()
    raw = weed.raw(url)
    with tarfile.open(TESTS / "data" / archive) as tar:
        for member in (member for member in tar if member.isfile() and member.name.startswith("bucket/")):
            raw.put(member.name.removeprefix("bucket/"), tar.extractfile(member).read())
    assert_whole(start_daemon("--shared", url, env=weed.env), "shared")
