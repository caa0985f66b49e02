"""Restored caches in mlx-lm's BatchGenerator."""

import copy

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import cache as lm

import tiny
from caches import assert_same, feed, prompt, rows
from kvstore_client import BatchQuantizedKVCache, InvalidInput, ShortRotatingKVCache, make_batchable


def alone(model, rest, cache, count):
    steps = generate_step(mx.array(rest), model, max_tokens=count, prompt_cache=copy.deepcopy(cache))
    return [token for token, _ in steps]


def together(model, rests, caches, counts):
    """The last prompt joins while the others are decoding."""
    generator = BatchGenerator(model, prefill_step_size=8)
    uids = generator.insert(rests[:-1], counts[:-1], caches[:-1])
    replies, finished = {}, {}
    while len(finished) < len(rests):
        for response in generator.next()[1]:
            replies.setdefault(response.uid, []).append(response.token)
            if response.finish_reason:
                finished[response.uid] = response.prompt_cache
        if replies and len(uids) < len(rests):
            uids += generator.insert(rests[-1:], counts[-1:], caches[-1:])
    return [replies[uid] for uid in uids], [finished[uid] for uid in uids]


@pytest.mark.parametrize(
    ("family", "bits"), [("llama", 4), ("llama", 8), ("qwen3_next", 4), ("gemma3_text", None), ("falcon_h1", None)]
)
def test_a_batch_of_restored_caches_generates_what_each_does_alone(common_daemon, family, bits):
    model, counts = tiny.model(family), [12, 5, 9, 7]
    store = common_daemon.client().for_model(model, kv_bits=bits, kv_group_size=32, quantized_kv_start=0)
    prompts, caches, rests = [prompt(n, n) for n in (70, 23, 12, 300)], [], []
    for tokens, known in zip(prompts, (60, 20, 0, 290), strict=True):
        if known:
            cache = tiny.run(model, tokens[:known])
            cache = [store.settings.quantized(layer) for layer in cache] if bits else cache
            store.put(tokens[:known], cache)
        hit = store.get(tokens)
        assert hit.length == known
        caches.append(make_batchable(hit.cache or lm.make_prompt_cache(model), bits, 32))
        rests.append(hit.rest)
    expected = [alone(model, *each) for each in zip(rests, caches, counts, strict=True)]
    replies, finished = together(model, rests, caches, counts)
    assert replies == expected
    for tokens, reply, cache in zip(prompts, replies, finished, strict=True):
        assert store.put(tokens + reply, cache)
        assert not bits or cache[-1].keys[0].dtype == mx.uint32


def test_a_short_ring_is_padded_and_not_filled_with_zeros(store):
    model, tokens = tiny.model("gemma3_text"), prompt(100)
    cache = tiny.run(model, tokens)
    ring = cache[0]
    ring.keys, ring.values, ring._idx = ring.keys[:, :, -20:], ring.values[:, :, -20:], 20
    store.put(tokens, cache)
    short = store.get([*tokens, 1]).cache
    assert (type(short[0]), short[0].size(), short[0].offset) == (ShortRotatingKVCache, 20, 100)
    full = tiny.run(model, prompt(70, 1))
    merged = short[0].merge([short[0], full[0]])
    assert merged.left_padding.tolist() == [12, 0]
    rests, caches, counts = [[5, 6, 7], [8], [9]], [short, full, copy.deepcopy(short)], [30, 10, 30]
    expected = [alone(model, *each) for each in zip(rests, caches, counts, strict=True)]
    assert together(model, rests, caches, counts)[0] == expected


def test_a_ring_from_a_padded_batch_gives_no_wrong_hit(store):
    model, tokens = tiny.model("gemma3_text"), prompt(151)
    generator = BatchGenerator(model, prefill_step_size=128)
    uid, _ = generator.insert([tokens, prompt(400, 1)])
    generator.next(), generator.next()
    cache, held = generator.extract_cache([uid])[uid]
    assert (len(held), cache[0].keys.shape[2]) == (150, 150)  # Most of the ring is padding.
    assert store.put(held, cache)
    assert_same(store.get(tokens).cache, cache)
    for length in range(20, 151, 13):
        hit = store.get(tokens[:length])
        ours = model(mx.array([hit.rest]), cache=hit.cache or lm.make_prompt_cache(model))
        assert mx.allclose(ours[0, -1], model(mx.array([tokens[:length]]))[0, -1], atol=1e-4).item()
    assert hit.length == 149


def unlike(tokens, bits=4, group_size=32):
    """Keys and values of different widths and contents."""
    layer = lm.KVCache()
    layer.update_and_fetch(rows(tokens, 1, width=128), rows(tokens, 2, width=64))
    return make_batchable([layer], bits, group_size)[0]


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_the_quantized_batch_keeps_every_row(bits):
    prompts = [prompt(n, n) for n in (300, 7, 255)]
    singles = [unlike(tokens[:-2], bits) for tokens in prompts]
    assert [single.size() for single in singles] == [298, 5, 253]
    batch = singles[0].merge(singles[:2])
    batch.extend(singles[2].merge(singles[2:]))
    assert batch.left_padding.tolist() == [0, 293, 45]
    assert batch.make_mask(1)[:, 0, 0].sum(axis=-1).tolist() == [299, 6, 254]
    batch.update_and_fetch(
        *(
            mx.concatenate([rows(t, salt, width=width)[:, :, -2:] for t in prompts])
            for salt, width in ((1, 128), (2, 64))
        )
    )
    for index, tokens in enumerate(prompts):
        assert_same([batch.extract(index)], [unlike(tokens, bits)])
    batch.filter([2, 1])
    assert (batch.trim(1), batch.size(), batch.offset.tolist()) == (1, 254, [254, 6])
    assert_same([batch.extract(1)], [unlike(prompts[1][:-1], bits)])
    assert batch.nbytes > 0


def test_unlike_formats_do_not_merge():
    tokens = prompt(5)
    for other in (unlike(tokens, bits=8), unlike(tokens, group_size=64), unlike(tokens, bits=None)):
        with pytest.raises(InvalidInput, match="one batch cannot hold both"):
            BatchQuantizedKVCache.merge([unlike(tokens), other])
    with pytest.raises(InvalidInput, match="8 bits"):
        BatchQuantizedKVCache([0], 32, 4).extend(BatchQuantizedKVCache([0], 32, 8))
    with pytest.raises(InvalidInput, match="ChunkedKVCache"):
        make_batchable([lm.ChunkedKVCache(8)])


def test_four_bits_take_at_most_029_of_the_ram(daemon):
    client, tokens, used = daemon.client(), prompt(1024), []
    cache = feed([lm.KVCache()], tokens, width=128)
    for name, layers in (("bf16", cache), ("4-bit", make_batchable(cache, 4))):
        client.for_id(name).put(tokens, layers)
        used.append(client.stats()["ram"]["used_bytes"] - sum(used))
    assert 0 < used[1] <= 0.29 * used[0]
    batch = BatchQuantizedKVCache.merge(make_batchable(client.for_id("4-bit").get(tokens).cache))
    assert batch.nbytes <= 0.29 * cache[0].nbytes
