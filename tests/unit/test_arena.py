"""Slots in shared memory."""

import os

from hypothesis import given
from hypothesis import strategies as st

from harness import MIB
from kvstore.ram.arena import Arena, byte_range, chunks

LIMIT = 16 * MIB
SIZES = st.sampled_from([1, 100, 4096, MIB - 1, MIB, MIB + 1, 3 * MIB + 17, 6 * MIB])


@given(st.lists(st.tuples(SIZES, st.integers(0, 9)), max_size=30))
def test_slots_never_overlap_and_all_comes_back(steps):
    arena, held = Arena(), []
    for mark, (size, to_free) in enumerate(steps):
        if slot := arena.allocate(size, LIMIT):
            assert [len(chunk) for chunk in chunks(slot)] == [min(MIB, size - at) for at in range(0, size, MIB)]
            for chunk in chunks(slot):
                chunk[:] = mark
            held.append((mark, size, slot))
        if to_free < len(held):
            mark, _, slot = held.pop(to_free)
            assert all(chunk.min() == chunk.max() == mark for chunk in chunks(slot))
            arena.free(slot)
        assert arena.used_bytes == sum(size for _, size, _ in held) <= arena.mapped_bytes <= LIMIT
        assert arena.audit() == []
    for _, _, slot in held:
        arena.free(slot)
    assert all([end - start for start, end in segment.holes] == [segment.size] for segment in arena.segments.values())


def test_scattered_holes_serve_a_large_slot():
    arena = Arena()
    slots = [arena.allocate(MIB, LIMIT) for _ in range(16)]
    for slot in slots[::2]:
        arena.free(slot)
    assert arena.allocate(8 * MIB + 1, LIMIT) is None
    large = arena.allocate(8 * MIB, LIMIT)
    for index, chunk in enumerate(chunks(large)):
        chunk[:] = index
    assert byte_range(large, 2 * MIB - 1, 2 * MIB + 1).tolist() == [1, 2]


def test_the_emptiest_segments_drain_and_retire():
    arena = Arena()
    full, sparse = arena.allocate(4 * MIB, LIMIT), arena.allocate(100, LIMIT)
    assert arena.drain_to(4 * MIB)
    assert (full[0].segment.draining, sparse[0].segment.draining) == (False, True)
    assert (arena.allocate(100, 4 * MIB), arena.retire_empty(60)) == (None, [])
    arena.free(sparse)
    assert (arena.retire_empty(60), arena.mapped_bytes) == ([sparse[0].segment], 4 * MIB)


def test_it_needs_no_memfd_create_in_python(monkeypatch):
    """conda's Python for Linux is built without it."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    slot = Arena().allocate(100, LIMIT)
    assert not os.get_inheritable(slot[0].segment.descriptor)
