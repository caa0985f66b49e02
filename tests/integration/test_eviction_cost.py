"""An eviction writes little that has nothing to do with what it removes."""

from caches import noise, prompt
from harness import MIB
from kvstore.ssd import scrub
from kvstore.ssd.database import Database
from kvstore.ssd.pages import find_leftovers
from remains import marked, remains


def test_a_volume_that_has_only_grown_is_not_scrubbed(in_process, monkeypatch):
    site, scrubbed, scrub_file = in_process(disk_budget=64 * MIB), [], scrub.scrub_file
    store, secret = site.store(), prompt(100, 99)
    assert store.put(secret, marked(secret)) and site.flush()
    for seed in range(8):
        assert store.put(prompt(256, seed), noise(256)) and site.flush()
    monkeypatch.setattr(scrub, "scrub_file", lambda path, *rest: scrubbed.append(path.name) or scrub_file(path, *rest))
    assert store.evict(secret).records
    assert remains(site.dir, secret) == set()
    assert sum("volume" in name for name in set(scrubbed)) <= 1 < len(site.core.tiers.ssd.volume_sizes()) - 1


def test_a_value_with_a_page_of_its_own_leaves_nothing_to_clear_after_it(tmp_path):
    db = Database(tmp_path / "file.mdb", ("items",), 1 << 30, create=True, syncs_commits=False)
    half, table = db.page_bytes // 2, db.tables[0]
    values = {b"%05d" % size: b"\xff" * size for size in [2 * half - 17, *range(half + 8, half - 22, -1)]}
    for key, value in values.items():
        with db.write() as txn:
            db.put(txn, table, key, value)
    assert dict(db.scan(table)) == values
    with db.read() as txn:
        assert txn.stat(table)["overflow_pages"] == len(values)
    with db.path.open("rb") as file:
        unused = find_leftovers(file.fileno(), "file").unused
    db.close()
    assert not [span for span in unused if (span.offset + span.size) % db.page_bytes == 0]
