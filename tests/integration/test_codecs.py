"""Each cache class comes back exact, and what cannot is refused. These also run on mlx-lm 0.31.3."""

import ast
import copy
import importlib
import threading
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models import cache as lm

import tiny
from caches import assert_hit, assert_same, bits, feed, hybrid, plain, prompt, rows, to_ssd
from kvstore_client import AttributeCodec, InvalidInput, register_codec
from kvstore_client.codecs.registry import has_codec
from kvstore_client.tensors.arrays import DTYPES


def test_neither_the_source_nor_a_result_aliases_the_store(store):
    tokens = prompt(600)
    source = plain(tokens)
    store.put(tokens, source)
    lm.trim_prompt_cache(source, 300)
    feed(source, prompt(600, 1), start=300)
    mx.eval([layer.keys for layer in source])
    first = assert_hit(store, tokens, plain(tokens)).cache
    lm.trim_prompt_cache(first, 500)
    feed(first, prompt(600, 2), start=100)
    mx.eval([layer.keys for layer in first])
    assert_hit(store, tokens, plain(tokens))


@pytest.mark.parametrize("offsets", [(599, 599), (856, 856), (600, 599), (600, 0)])
def test_a_wrong_token_count_is_refused_with_both_numbers(store, offsets):
    tokens = prompt(900)
    cache = [plain(tokens[:offset], layers=1)[0] if offset else lm.KVCache() for offset in offsets]
    with pytest.raises(InvalidInput, match=rf"600 tokens.*offset {offsets[1]}"):
        store.put(tokens[:600], cache)
    assert store.get(tokens).reason.kind == "nothing_stored"


def test_the_very_tokens_that_were_put(client):
    tokens, store, other = prompt(500), client.for_id("plain"), client.for_id("hybrid")
    store.put(tokens, plain(tokens))
    hit = store.get(tokens)
    assert (hit.length, hit.rest, hit.tier, hit.reason.kind) == (499, tokens[-1:], "ram", "hit")
    assert_same(hit.cache, plain(tokens), 499)
    other.put(tokens[:300], hybrid(tokens[:300]))
    other.put(tokens, hybrid(tokens))
    assert_same(other.get(tokens).cache, hybrid(tokens[:300]))


def test_padding_and_trimmed_rows_never_return(store):
    tokens = prompt(70)
    cache = plain(tokens)
    lm.trim_prompt_cache(cache, 6)
    assert store.put(tokens[:64], cache).sent_bytes == 64 * 2 * 2 * 2 * 64 * 2
    hit = store.get(tokens)
    assert_same(hit.cache, plain(tokens[:64]))
    assert hit.cache[0].keys.shape[2] >= 70
    assert not hit.cache[0].keys[:, :, 64:].any().item()


RING_HISTORIES = {
    "one short": [31],
    "one short, decoded": [1] * 31,
    "full": [32],
    "one past": [32, 1],
    "long prefill": [300],
    "two prefills": [300, 270],
    "wrapped": [20] + [1] * 57,
    "wrapped at a block's edge": [250] + [1] * 11,
    "wrapped, then a prefill": [20] + [1] * 30 + [5],
}


@pytest.mark.parametrize("keep", [0, 4])
def test_rings_keep_their_physical_order(client, keep):
    model = tiny.model("llama")
    for name, steps in RING_HISTORIES.items():
        store, tokens = client.for_id(name), prompt(sum(steps))
        live, at = [lm.RotatingKVCache(32, keep) for _ in model.layers], 0
        for step in steps:
            tiny.run(model, tokens[at : at + step], live)
            at += step
        saved = copy.deepcopy(live)
        store.put(tokens, live)
        for token in range(5):
            tiny.run(model, [token], live)
        tiny.assert_exact(model, store.get([*tokens, 1]).cache, saved)


@settings(max_examples=40)
@given(
    size=st.sampled_from([5, 64, 300]),
    keep=st.sampled_from([0, 4]),
    bursts=st.lists(st.tuples(st.integers(1, 400), st.integers(0, 70)), min_size=1, max_size=3),
)
def test_any_ring_history_comes_back(store, size, keep, bursts):
    steps = [step for prefill, decoded in bursts for step in [prefill] + [1] * decoded]
    tokens = prompt(sum(steps))
    cache = feed([lm.RotatingKVCache(size, keep), lm.ChunkedKVCache(size)], tokens, steps, width=4)
    store.evict()
    assert store.put(tokens, cache)
    assert_hit(store, tokens, cache)


def test_a_ring_restores_wherever_its_window_is_stored(store):
    tokens = prompt(700)
    store.put(tokens[:50], feed([lm.RotatingKVCache(64, 4)], tokens[:50]))
    assert_same(store.get([*tokens[:30], 0]).cache, feed([lm.RotatingKVCache(64, 4)], tokens[:30]))
    store.put(tokens, feed([lm.RotatingKVCache(64, 4)], tokens, [500, 200]))  # It holds rows 441 to 700.
    assert store.lookup(tokens).lengths == (range(1, 51), range(700, 701))  # Only its last window counts.
    for length in (501, 550, 600, 650):
        store.put(tokens[:length], feed([lm.RotatingKVCache(64, 4)], tokens[:length]))
    assert store.lookup(tokens).lengths == (range(1, 51), range(501, 701))
    (ring,) = store.get([*tokens[:590], 0]).cache
    assert (type(ring), ring.offset, ring._idx) == (lm.RotatingKVCache, 590, 64)
    assert bits(ring.keys) == bits(mx.concatenate([rows(tokens)[:, :, :4], rows(tokens)[:, :, 530:590]], axis=2))
    assert store.get([*tokens[:500], 0]).length == 50


@pytest.mark.parametrize("steps", [[99, 1], [100], [20] + [1] * 80])
def test_a_window_model_gets_all_but_the_last_of_the_tokens_that_were_put(client, steps):
    model, tokens = tiny.model("gemma3_text"), prompt(100)
    store, cache, at = client.for_model(model), None, 0
    for step in steps:
        cache, at = tiny.run(model, tokens[at : at + step], cache), at + step
    store.put(tokens, cache)
    hit = store.get(tokens)
    assert (hit.length, hit.reason.kind) == (99, "hit")
    ours, cold = model(mx.array([[*hit.rest, 5, 6]]), cache=hit.cache), model(mx.array([[*tokens, 5, 6]]))
    assert mx.allclose(ours, cold[:, -3:], atol=1e-4).item()


def test_a_ring_whose_front_does_not_fit_is_stored_without_it(start_daemon):
    store, tokens = start_daemon("--budget", "4M", "--disk-budget", "0").store(), prompt(2000)
    assert store.put(tokens, feed([lm.RotatingKVCache(64)], tokens, heads=8, width=128))
    (ring,) = store.get([*tokens, 0]).cache
    assert bits(ring.keys) == bits(rows(tokens, heads=8, width=128)[:, :, -64:])


def test_a_ring_trimmed_after_wrapping_is_refused(store):
    tokens = prompt(100)
    cache = feed([lm.RotatingKVCache(32)], tokens, [60, 40])
    cache[0].trim(3)
    with pytest.raises(InvalidInput, match="trimmed after it wrapped"):
        store.put(tokens[:97], cache)


def test_quantized_caches_through_the_ssd(client):
    tokens = prompt(300)
    caches = {
        f"{width} bits by {group}": [layer.to_quantized(group, width) for layer in plain(tokens, width=128)]
        for width in (2, 3, 4, 5, 6, 8)
        for group in (32, 64, 128)
    }
    for name, cache in caches.items():
        client.for_id(name).put(tokens, cache)
    to_ssd(client)
    for name, cache in caches.items():
        assert_hit(client.for_id(name), tokens, cache, "ssd")


def test_every_class_and_dtype_mixed_across_layers(client, store):
    tokens, cache = prompt(601), []
    for dtype in DTYPES.values():
        if dtype == mx.float64 and mx.default_device() == mx.gpu:
            continue  # Metal has none to compute with.
        cache += feed([lm.KVCache(), lm.ArraysCache(3)], tokens, width=3, heads=3, dtype=dtype)
    nested = lm.CacheList(lm.ArraysCache(2), lm.CacheList(lm.RotatingKVCache(40), lm.KVCache()))
    others = [lm.ConcatenateKVCache(), lm.ChunkedKVCache(100), lm.QuantizedKVCache(32, 8), nested]
    cache += feed(others, tokens, [300, 298, 1, 1, 1]) + feed([lm.RotatingKVCache(40)], tokens, dtype=mx.float16)
    keys_only = lm.KVCache()
    keys_only.update_and_fetch(rows(tokens), mx.zeros((1, 2, 601, 0)))
    cache.append(lm.CacheList(keys_only, lm.KVCache()))
    assert store.put(tokens, cache)
    assert_hit(store, tokens, cache, "ram")
    to_ssd(client)
    assert_hit(store, tokens, cache, "ssd")


def test_strided_and_broadcast_arrays_keep_their_values(store):
    tokens, (layer, state) = prompt(300), [lm.ConcatenateKVCache(), lm.ArraysCache(3)]
    transposed = mx.contiguous(rows(tokens).transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
    layer.update_and_fetch(transposed, rows(tokens, 1)[..., ::2])
    state.cache = [mx.broadcast_to(mx.array(1.5), (1, 4, 4)), mx.array(7), rows(tokens)[:, :, ::-3]]
    store.put(tokens, [layer, state])
    assert_hit(store, tokens, [layer, state])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mamba", "qwen3_next", "falcon_h1"])
def test_models_go_on_with_the_same_logits(client, family):
    model, tokens = tiny.model(family), prompt(300)
    store = client.for_model(model)
    cache = tiny.run(model, tokens[-1:], tiny.run(model, tokens[:-1]))
    store.put(tokens, cache)
    to_ssd(client)
    tiny.assert_exact(model, store.get([*tokens, 1]).cache, cache)


class Tagged(lm.KVCache):
    def __init__(self):
        super().__init__()
        self.tag = 3


def test_unknown_classes_fields_and_batches_are_refused_by_name(store):
    tokens = prompt(10)
    extra = plain(tokens)
    extra[1].rope_deltas = 3
    two = lm.KVCache()
    two.update_and_fetch(*[mx.zeros((2, 2, 10, 4))] * 2)
    for cache, message in (
        (feed([Tagged()], tokens), "no codec for test_codecs.Tagged.*register_codec"),
        (extra, "layer 1.*'rope_deltas'.*register_codec"),
        ([lm.KVCache.merge(plain(tokens))], r"BatchKVCache holds a batch.*extract"),
        ([lm.ArraysCache.merge([hybrid(tokens)[0]] * 2)], "batch of 2"),
        ([two], "batch of 2"),
        ([lm.ArraysCache(2)], "cache is empty"),
        ([None], "no codec for builtins.NoneType"),
        (two, "a prompt cache is a list"),
    ):
        with pytest.raises(InvalidInput, match=message):
            store.put(tokens, cache)
    assert store.get(tokens).reason.kind == "nothing_stored"
    assert store.put(tokens, plain(tokens))


def test_a_user_registers_a_codec(store):
    class Summary:
        def __init__(self, offset, mean):
            self.offset, self.mean = offset, mean

    register_codec(Summary, AttributeCodec(Summary, arrays=["mean"], integers=["offset"], kind=f"S{id(Summary)}"))
    tokens = prompt(40)
    cache = [Summary(40, rows(tokens)[:, :, -1]), *plain(tokens)]
    store.put(tokens, cache)
    assert_hit(store, tokens, cache)
    with pytest.raises(InvalidInput, match="'KVCache' already stands for"):
        register_codec(Tagged, AttributeCodec(Tagged, arrays=[], kind="KVCache"))


def test_every_cache_class_of_mlx_lm_has_a_codec():
    not_one_prompts = {"_BaseCache", "BatchKVCache", "BatchRotatingKVCache", "LRUPromptCache", "TokenBuffer"}
    found = []
    for path in (Path(mlx_lm.__file__).parent / "models").glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name not in not_one_prompts:
                names = [node.name, *map(ast.unparse, node.bases)]
                methods = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
                if any("Cache" in name for name in names) or methods & {"is_trimmable", "update_and_fetch"}:
                    found.append(getattr(importlib.import_module(f"mlx_lm.models.{path.stem}"), node.name))
    assert lm.RotatingKVCache in found
    assert [cls for cls in found if not has_codec(cls)] == []


class Stack(NamedTuple):
    k: mx.array
    v: mx.array


def test_a_stacked_pair_stores_its_filled_rows_only(store):
    def empty(capacity, heads=2):
        return Stack(*[mx.zeros((3, 1, capacity, heads, 8), mx.float16)] * 2)

    tokens = prompt(300)
    pair = Stack(*(mx.random.normal((3, 1, 512, 2, 8)).astype(mx.float16) for _ in "kv"))
    assert store.put(tokens, pair).sent_bytes == 2 * 3 * 300 * 2 * 8 * 2
    for capacity, length in ((1024, 300), (280, 280)):
        hit = store.get([*tokens, 1], like=empty(capacity))
        assert (type(hit.cache), hit.length, hit.cache.k.shape[2]) == (Stack, length, capacity)
        for restored, original in zip(hit.cache, pair, strict=True):
            assert bits(restored[:, :, :length]) == bits(original[:, :, :length])
            assert not restored[:, :, length:].any().item()
    assert store.get(tokens).reason.kind == "other_settings"
    assert store.get(tokens, like=empty(512, heads=4)).reason.kind == "other_settings"
    with pytest.raises(InvalidInput, match=r"600 tokens.*512 rows"):
        store.put(prompt(600), pair)


def test_tokens_of_any_integer_type(store):
    tokens = prompt(20)
    store.put(mx.array(tokens, mx.uint8), plain(tokens))
    for form in (tuple(tokens), np.array(tokens, np.uint64), np.array(tokens, ">i2"), mx.array([tokens])):
        assert store.get(form).rest == tokens[-1:]
    for wrong in ("text", [1.5], [[1], [2]], [2**63], [1, [2]], None, mx.zeros(3, mx.bfloat16)):
        with pytest.raises(InvalidInput, match="tokens must be"):
            store.get(wrong)
    assert store.get([]).length == store.get(tokens[:1]).length == 0


def test_put_get_and_decode_on_three_threads(client):
    model, tokens, results = tiny.model("falcon_h1"), prompt(100), {}
    store = client.for_model(model)

    def put():
        cache = lm.make_prompt_cache(model)
        model(mx.array([tokens]), cache=cache)  # Still lazy.
        store.put(tokens, cache)

    def get():
        results["hit"] = store.get([*tokens, 1])

    def decode():
        tiny.assert_exact(model, results["hit"].cache, tiny.run(model, tokens))
        results["decoded"] = True

    for step in (put, get, decode):
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    assert results["decoded"]
