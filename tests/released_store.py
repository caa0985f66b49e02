"""What tests/data/store-b0e0f55.tar.gz holds: a store with a past, as release 0.2.0.dev0 (b0e0f55) left it.

To make the archive again, run this file with that release's Python, and with that release's tests first on the path.
"""

import sys
import tarfile

from mlx_lm.models import cache as lm

from caches import feed, prompt

MAKERS = {
    "plain": lambda tokens: feed([lm.KVCache()], tokens, width=8),
    "windowed": lambda tokens: feed([lm.RotatingKVCache(64), lm.KVCache()], tokens, width=2),
    "hybrid": lambda tokens: feed([lm.ArraysCache(2), lm.KVCache()], tokens, width=2),
}
SALTS = {None: prompt(420, 1), "alice": prompt(420, 2), "alice\nchat": prompt(420, 3)}
LENGTHS = (150, 300, 420)
"""Each prompt grew in these steps, so the short blocks that it outgrew lie in free pages."""
EVICTED = prompt(300, 4)
"""That release's `evict` left it in free pages too."""


def _write(archive):
    from harness import Daemon

    with Daemon() as daemon:
        client = daemon.client()
        for name, make in MAKERS.items():
            assert client.for_id(name).put(EVICTED, make(EVICTED))
            for length in LENGTHS:
                for salt, tokens in SALTS.items():
                    assert client.for_id(name, salt=salt).put(tokens[:length], make(tokens[:length]))
                assert client.flush()
        for name in MAKERS:
            assert client.for_id(name).evict(EVICTED).records
        daemon.stop()
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(daemon.dir, "store", filter=lambda member: member.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    _write(sys.argv[1])
