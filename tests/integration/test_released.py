"""What the first release stored opens whole."""

import tarfile

import pytest

import released
import seaweed
from caches import assert_hit
from harness import TESTS, Daemon


@pytest.fixture
def unpacked():
    daemon = Daemon()
    with tarfile.open(TESTS / "data/format-1.tar.gz") as tar:
        tar.extractall(daemon.folder, filter="data")
    yield daemon
    daemon.remove()


def assert_whole(daemon, tier):
    for name, make in released.MAKERS.items():
        for length in released.LENGTHS:
            tokens = released.TOKENS[:length]
            store = daemon.client().for_id(name, salt="salt")
            assert_hit(store, tokens, make(tokens), tier)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_store_of_format_1(unpacked, has_index):
    for path in () if has_index else unpacked.dir.glob("index-*"):
        path.unlink()
    for _ in range(2):
        unpacked.start()
        assert_whole(unpacked, "ssd")
        assert sorted(model["name"] for model in unpacked.stats()["models"]) == sorted(released.MAKERS)
        assert [prompt.pinned for prompt in unpacked.client().link.list(released.PINNED).prompts] == [True]
        assert unpacked.check() == []
        unpacked.stop()


@pytest.mark.skipif(not seaweed.AVAILABLE, reason="it needs SeaweedFS (`weed`) on the PATH")
@pytest.mark.xdist_group("seaweed")
def test_a_bucket_of_format_1(unpacked, start_daemon):
    with seaweed.Seaweed() as weed:
        url, folder = weed.new_url(), unpacked.folder / "bucket"
        for path in (path for path in folder.rglob("*") if path.is_file()):
            weed.raw(url).put(path.relative_to(folder).as_posix(), path.read_bytes())
        assert_whole(start_daemon("--shared", url, env=weed.env), "shared")
