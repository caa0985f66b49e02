"""Records without a client."""

import numpy as np

from kvstore.format.records import Kind, Record, record_key

ROOT = Record(b"r" * 32, b"s" * 32, b"r" * 32, Kind.ROOT, 0, 0, 0, b"", 0, b"", 0)


def blocks(count, seed, size=4096, parent=ROOT):
    """Full blocks, each below the one before."""
    line = []
    for _ in range(count):
        tokens, start = np.full(256, seed, "<i8").tobytes(), parent.end
        key = record_key(parent.key, tokens)
        parent = Record(key, parent.key, ROOT.key, Kind.BLOCK, 0, start, start + 256, tokens, size, b"", 0)
        line.append(parent)
    return line


class Pinned(set):
    """Counts how often it is asked."""

    releases = asked = 0

    def __contains__(self, key):
        self.asked += 1
        return super().__contains__(key)

    def release(self):
        self.clear()
        self.releases += 1


def run(job):
    """What a job in slices returns."""
    while True:
        try:
            next(job)
        except StopIteration as end:
            return end.value
