"""Which models and settings share rows."""

import shutil

import mlx.core as mx
import pytest
from mlx_lm import load
from mlx_lm.models import cache as lm
from mlx_lm.tuner.utils import linear_to_lora_layers

import tiny
from caches import assert_same, prompt
from kvstore_client import InvalidInput
from kvstore_client.identity.models import ModelDigest


def digest(model):
    return ModelDigest(model).value


def adapted(folder, seed=1, scale=2.0, **config):
    model, _ = load(str(folder), model_config=config)
    mx.random.seed(seed)
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": scale, "dropout": 0.0})
    return model


def test_a_copy_hits_and_any_change_misses(common_daemon, tmp_path):
    client, tokens = common_daemon.client(), prompt(50)
    folder = tiny.save("llama", tmp_path / "model")
    original = adapted(folder)
    client.for_model(original).put(tokens, tiny.run(original, tokens))
    retrained = adapted(folder)
    retrained.model.layers[0].mlp.up_proj.weight[3, 5] += 1e-3
    changed = [retrained, adapted(folder, seed=2), adapted(folder, scale=2.5), adapted(folder, rope_theta=5e5)]
    assert [client.for_model(model).get(tokens).length for model in changed] == [0] * 4
    assert client.for_model(adapted(shutil.copytree(folder, tmp_path / "elsewhere"))).get(tokens).length == 49


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_running_a_model_does_not_change_its_identity(family):
    model = tiny.build(family)
    before = digest(model)
    tiny.run(model, prompt(5))
    assert digest(model) == before == digest(tiny.build(family))
    assert digest(tiny.build(family, seed=1)) != before


def test_float_and_quantized_rows_never_meet(client):
    model, tokens = tiny.model("llama"), prompt(700)
    store = client.for_model(model, kv_bits=4, kv_group_size=32, quantized_kv_start=400)
    early = tiny.run(model, tokens[:300])
    store.put(tokens[:300], early)
    late = [layer.to_quantized(32, 4) for layer in tiny.run(model, tokens)]
    store.put(tokens, late)
    assert_same(store.get([*tokens, 0]).cache, late)
    assert_same(store.get([*tokens[:500], 0]).cache, late, 500)
    assert_same(store.get([*tokens[:350], 0]).cache, early)  # Before its start, nothing may be quantized.
    for other in (store.with_settings(kv_bits=8), client.for_model(model)):
        hit = other.get(tokens)
        assert (hit.length, hit.reason.kind) == (0, "other_settings")
        assert "kv_bits=4" in hit.reason


def test_a_put_that_contradicts_the_settings_is_refused_with_their_name(client):
    model, tokens = tiny.model("qwen3_next"), prompt(40)
    state, rows = tiny.run(model, tokens)
    packed = [state, rows.to_quantized(32, 4)]
    ring = tiny.run(model, tokens, [lm.ArraysCache(2), lm.RotatingKVCache(16, 4)])
    for cache, settings, name in (
        (packed, {}, "kv_bits"),
        (packed, {"kv_bits": 8, "kv_group_size": 32}, "kv_bits"),
        (packed, {"kv_bits": 4}, "kv_group_size"),
        (packed, {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 100}, "quantized_kv_start"),
        ([state, rows], {"kv_bits": 4, "quantized_kv_start": 0}, "kv_bits"),
        (ring, {}, "max_kv_size"),
        (ring, {"max_kv_size": 32}, "max_kv_size"),
        ([state, rows], {"draft_model": tiny.model("llama")}, "draft_model"),
    ):
        with pytest.raises(InvalidInput, match=name):
            client.for_model(model, **settings).put(tokens, cache)
    assert client.stats()["models"] == []
    for cache, settings in ((ring, {"max_kv_size": 16}), (packed, {"kv_bits": 4, "kv_group_size": 32})):
        store = client.for_model(model, **settings)
        store.put(tokens, cache)
        assert_same(store.get([*tokens, 0]).cache, cache)
