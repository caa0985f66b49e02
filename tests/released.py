"""What tests/data/format-1.tar.gz holds: a store and a bucket that the first release wrote.

To make such an archive for another release, run this file on that release's checkout, with `weed` on the PATH.
"""

import os
import shutil
import sys
import tarfile
from unittest import mock

from mlx_lm.models import cache as lm

from caches import feed, prompt

TOKENS = prompt(600)
LENGTHS = (300, 600)
PINNED = "hybrid"
MAKERS = {
    "plain": lambda tokens: feed([lm.KVCache()], tokens, width=8),  # Its full blocks are compressed.
    "quantized": lambda tokens: [feed([lm.KVCache()], tokens, width=32)[0].to_quantized(32, 4)],
    "long ring": lambda tokens: feed([lm.RotatingKVCache(64, 4)], tokens, width=2),
    "wrapped ring": lambda tokens: feed([lm.RotatingKVCache(64)], tokens, [len(tokens) - 9] + [1] * 9, width=2),
    "hybrid": lambda tokens: feed([lm.ArraysCache(2), lm.KVCache()], tokens, width=2),
}


def _write(archive):
    import seaweed
    from harness import InProcess
    from kvstore.shared.prefix import SharedConfig

    with seaweed.Seaweed() as weed, mock.patch.dict(os.environ, weed.env):
        url = weed.new_url()
        site = InProcess(shared=SharedConfig(url, weed.folder, "none"))
        for name, make in MAKERS.items():
            for length in LENGTHS:
                assert site.client().for_id(name, salt="salt").put(TOKENS[:length], make(TOKENS[:length]))
                assert site.flush()
        with mock.patch("time.time", return_value=2.0**33):  # So that the pin does not expire.
            assert site.client().for_id(PINNED, salt="salt").pin(TOKENS)
        assert site.flush()
        site.stop()
        for item in weed.raw(url).list().collect():
            path = site.folder / "bucket" / item["path"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bytes(weed.raw(url).get(item["path"]).bytes()))
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("store", "bucket"):
            tar.add(site.folder / name, name, filter=lambda member: member.replace(uname="", gname="", deep=False))
    shutil.rmtree(site.folder)


if __name__ == "__main__":
    _write(sys.argv[1])
