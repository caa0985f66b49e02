"""Excerpts hold whole characters, and a list of misses says what it leaves out."""

import pytest

import byte_tokenizers
from caches import plain
from kvstore_client.insight.misses import explained_misses
from kvstore_client.insight.text import Detokenizer
from kvstore_client.tokens import as_tokens

KINDS = ("byte-level", "byte-fallback")
TEXT = "🦊é שלום 語a🦉🦉"


@pytest.mark.parametrize("kind", KINDS)
def test_an_excerpt_has_every_whole_character_and_no_part_of_another(tmp_path, kind):
    detokenizer, data = Detokenizer([byte_tokenizers.save(tmp_path, kind)]), TEXT.encode()
    for start in range(len(data)):
        for end in range(start + 1, len(data) + 1):
            text = detokenizer.text(as_tokens(list(data[start:end])).tobytes())
            assert text == data[start:end].decode(errors="ignore")


def miss(store, *texts):
    for text in texts:
        tokens = list(text.encode())
        store.get(tokens)
        store.put(tokens, plain(tokens, width=2))


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_that_part_inside_a_character(in_process, tmp_path, kind):
    client, rest = in_process().client(), " ".join(f"שורה {number}" for number in range(60))
    miss(client.for_id("model"), f"{TEXT}a🦊 {rest}", f"{TEXT}a🦉 {rest}")
    (row,) = explained_misses(client, 9, byte_tokenizers.save(tmp_path, kind))
    assert [row["fork"][side] for side in ("before", "stored", "asked")] == [
        f"{TEXT}a",
        f"🦊 {rest}"[:120],
        f"🦉 {rest}"[:120],
    ]


def test_misses_says_what_it_leaves_out(daemon):
    rest = " ".join(map(str, range(100)))
    assert daemon.cli("misses").stdout == "No costly misses since the daemon started.\n"
    for name in ("one", "two"):
        miss(daemon.store(name), f"It is 9:05. {rest}", f"It is 9:06. {rest}")
    assert "And 1 more; see --count." in daemon.cli("misses", "-n", 1).stdout
    daemon.cli("evict", "--all", "-y")
    assert daemon.cli("misses").stdout.startswith("None to show. 2 misses went with an eviction")
