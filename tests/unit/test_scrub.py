"""A scrubbed LMDB file has every live item, and no byte of a deleted one."""

import errno
import random
import threading

import pytest

from kvstore.ssd import database, scrub
from kvstore.ssd.database import Database
from kvstore.ssd.gate import ReaderGate
from kvstore.wire.errors import Damage

MARK_BYTES = 8


class File:
    """Each key and value repeats a mark of its own, so that a fragment of it is found too."""

    def __init__(self, path):
        self.path, self.gate, self.db = path, ReaderGate(), None
        self.random, self.live, self.deleted = random.Random(1), {}, set()
        self.reopen()

    def reopen(self):
        if self.db:
            self.db.close()
        self.db = Database(self.path, ("items",), 1 << 30, create=True, syncs_commits=False)

    def churn(self, puts, deletes):
        with self.db.write() as txn:
            for _ in range(puts):
                mark = self.random.randbytes(MARK_BYTES)
                key, size = mark * self.random.randint(2, 36), self.random.choice([1, 9, 70, 300, 450, 700, 4000])
                self.live[key] = mark * size
                txn.put(key, self.live[key], db=self.db.tables[0])
            for key in self.random.sample(sorted(self.live), deletes):
                txn.delete(key, db=self.db.tables[0])
                self.deleted.add(key[:MARK_BYTES])
                del self.live[key]

    def scrub(self):
        return scrub.scrub_file(self.path, self.gate, self.reopen)

    def remains(self):
        data = self.path.read_bytes()
        return sum(mark in data for mark in self.deleted)

    def assert_whole(self):
        database.verify_structure(self.path)
        assert all(self.db.get(self.db.tables[0], key) == value for key, value in self.live.items())
        assert self.db.count(self.db.tables[0]) == len(self.live)


@pytest.fixture
def file(tmp_path):
    file = File(tmp_path / "file.mdb")
    file.churn(300, 0)
    yield file
    file.db.close()


def no_holes(descriptor, span):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@pytest.mark.parametrize("has_holes", [True, False])
def test_nothing_deleted_is_left_or_comes_back_with_a_later_write(file, monkeypatch, has_holes):
    if not has_holes:
        monkeypatch.setattr(scrub, "_punch_hole", no_holes)
    for _ in range(3):
        file.churn(40, 60)
        assert file.remains()
        assert file.scrub()
        file.churn(30, 0)
        assert file.remains() == 0
        file.assert_whole()


def test_a_second_scrub_writes_nothing(file, monkeypatch):
    file.churn(0, 100)
    assert file.scrub()
    monkeypatch.setattr(scrub, "_write", lambda *_: pytest.fail("it wrote"))
    assert file.scrub()


def test_a_reader_of_an_earlier_commit_keeps_its_pages_and_stalls_no_other(file):
    before = dict(file.live)
    with file.gate, file.db.read() as txn:
        file.churn(0, 100)
        assert not file.scrub()
        assert dict(txn.cursor(file.db.tables[0])) == before
        other = threading.Thread(target=lambda: (file.gate.__enter__(), file.gate.__exit__()))
        other.start()
        other.join(30)
        assert not other.is_alive()
    assert file.scrub() and file.remains() == 0


def test_a_file_with_a_bad_page_is_left_as_it_is(file):
    file.db.close()
    data, size = bytearray(file.path.read_bytes()), file.db.page_bytes
    for at in range(2 * size, len(data), size):
        data[at + 10] ^= 0x40 * (data[at + 10] == 1)  # The flags of each branch page.
    file.path.write_bytes(data)
    with pytest.raises(Damage, match="corrupt"):
        scrub.scrub_file(file.path, file.gate, lambda: None)
    assert file.path.read_bytes() == data
