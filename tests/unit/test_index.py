"""The SSD's index: its eviction order and its totals."""

from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore.format.priority import LastUse, Priority, Probation
from kvstore.ssd.index import Index
from kvstore.ssd.volume import Placed
from records import ROOT, Pinned, blocks, run


@pytest.fixture
def index(tmp_path):
    index = Index(tmp_path / "index.mdb", create=True)
    yield index
    assert run(index.audit()) == []
    index.db.close()


def add(index, records, stamp, priority=Priority.ONCE):
    with index.edit() as edit:
        for record in records:
            edit.add(Placed(record, 1, record.size), LastUse(stamp, priority))


def evict(index, count, pinned=()):
    removed = []
    with index.edit() as edit:
        for placed in islice(edit.victims(pinned, Probation(), bool, 2**62), count):
            edit.remove(placed)
            removed.append(placed.record)
    return removed


def test_tails_go_first_and_a_use_of_the_tip_keeps_all_above_it(index):
    head = blocks(2, 0)
    old, new = blocks(2, 1, parent=head[-1]), blocks(1, 2, parent=head[-1])
    other = blocks(1, 3)
    add(index, [ROOT, *head, *old], 1)
    add(index, new, 2)
    add(index, other, 3)
    with index.edit() as edit:
        edit.touch(new[0], LastUse(4))
    assert evict(index, 9) == [*old[::-1], *other, *new, *head[::-1], ROOT]


def test_pinned_records_are_passed_over_once(index):
    records, pinned = [blocks(1, seed)[0] for seed in range(300)], Pinned()
    for stamp, record in enumerate([ROOT, *records]):
        add(index, [record], stamp)
    pinned.update(record.key for record in records[:200])
    assert [evict(index, 1, pinned)[0] for _ in range(50)] == records[200:250]
    assert pinned.asked <= 300
    index.forget_pinned()
    assert evict(index, 1) == records[:1]


def test_an_edit_that_fails_leaves_nothing(index):
    add(index, [ROOT, *blocks(3, 0)], 1)
    with pytest.raises(ZeroDivisionError), index.edit() as edit:
        raise ZeroDivisionError(list(edit.remove_subtree(ROOT.key)))
    assert index.chain(ROOT.key).records == 4


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 4)), max_size=8))
def test_totals_and_order_follow_any_history(index, steps):
    evict(index, 1000)
    stored = set()
    for stamp, (first, second, to_evict) in enumerate(steps):
        head = blocks(2, first)
        line = [ROOT, *head, *blocks(2, second, parent=head[-1])]
        add(index, line[::-1] if stamp % 2 else line, stamp)
        stored = (stored | set(line)) - set(evict(index, to_evict))
        totals = index.chain(ROOT.key)
        assert (totals.records, totals.bytes) == (len(stored), sum(record.size for record in stored))
        assert run(index.audit()) == []


def test_what_is_spent_goes_first_and_what_was_reused_last(index):
    reused, once, stale = (blocks(2, seed) for seed in range(3))
    add(index, [ROOT, *reused], 1)
    add(index, once, 2)
    add(index, stale, 3)
    with index.edit() as edit:
        edit.touch(reused[-1], LastUse(0, Priority.REUSED))
        edit.set_stale(stale[-1])
    assert evict(index, 9) == [stale[1]]
    assert evict(index, 9) == [*once[::-1], stale[0], *reused[::-1], ROOT]
