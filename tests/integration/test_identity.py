"""Which models and settings share rows."""

import functools
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_map
from mlx_lm import load, stream_generate
from mlx_lm.models import cache as lm
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers

import tiny
from caches import assert_same, prompt
from harness import MIB
from kvstore_client import InvalidInput
from kvstore_client.identity.digest import ModelDigest
from kvstore_client.identity.models import ModelIdentity
from kvstore_client.identity.released import ReleasedDigest, released_id
from kvstore_client.ranks import Ranks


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


def generate(store, tokens, **options):
    responses = list(store.stream_generate(tiny.tokenizer(), tokens, 6, **options))
    return [response.token for response in responses], responses[0].cached_tokens


def cold(model, tokens):
    return [response.token for response in stream_generate(model, tiny.tokenizer(), tokens, 6)]


def _write_in_place(model):
    model.model.layers[0].self_attn.v_proj.weight[3, 5] += 4


def _add_an_adapter(model):
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 20.0, "dropout": 0.0})
    model.update(tree_map(lambda array: array + 0.05, model.trainable_parameters()))


CHANGES = {
    "update": lambda model: model.update(tiny.model("llama", 1).parameters()),
    "in place": _write_in_place,
    "adapter": _add_an_adapter,
    "set_dtype": lambda model: model.set_dtype(mx.bfloat16),
    "quantize": lambda model: nn.quantize(model, 32, 4),
    "setting": lambda model: setattr(model.model.layers[0].self_attn, "scale", 3.0),
    "layer": lambda model: model.model.layers.reverse(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_after_for_model_gives_its_new_answer(daemon, change):
    model, tokens, client = tiny.build("llama"), prompt(50), daemon.client()
    store = client.for_model(model)
    salted = store.with_salt("a")
    generate(store, tokens), generate(salted, tokens)
    CHANGES[change](model)
    assert salted.get(tokens).length == 0
    assert [generate(store, tokens) for _ in range(2)] == [(cold(model, tokens), 0), (cold(model, tokens), 49)]
    assert client.for_model(model).get(tokens).length == 49
    assert client.for_model(tiny.build("llama")).get(tokens).length == 49


def test_rows_from_around_a_change_are_stored_under_neither_identity(daemon):
    model, client = tiny.build("llama"), daemon.client()
    store, stale = client.for_model(model), tiny.run(model, prompt(50))
    _write_in_place(model)
    assert "the model has changed" in store.put(prompt(50), stale).problem
    responses = store.stream_generate(tiny.tokenizer(), prompt(50), 6)
    next(responses)
    model.model.layers[0].self_attn.v_proj.weight[3, 5] = (
        tiny.model("llama").model.layers[0].self_attn.v_proj.weight[3, 5]
    )
    list(responses)
    assert client.stats()["models"] == []
    _write_in_place(model)
    assert generate(store, prompt(50))[1] == 0


def test_a_draft_model_that_changes_is_noticed(daemon):
    draft, tokens = tiny.build("llama", 1), prompt(50)
    store = daemon.client().for_model(tiny.model("llama"), draft_model=draft)
    assert [generate(store, tokens)[1] for _ in range(2)] == [0, 49]
    _write_in_place(draft)
    assert generate(store, tokens)[1] == 0


def test_a_store_keeps_no_replaced_weights_alive(common_daemon):
    model = tiny.build("llama", intermediate_size=8192)
    store, before = common_daemon.client().for_model(model), mx.get_active_memory()
    model.set_dtype(mx.bfloat16)
    mx.eval(model.parameters())
    assert mx.get_active_memory() < before - 5 * MIB
    assert not store.get([1, 2])


_MODEL_FILE = """
from mlx_lm.models.llama import Model as Llama, ModelArgs

GAIN = 2.0
calls = []

def soften(logits):
    return logits / 3

class Model(Llama):
    shift = 1

    def __call__(self, inputs, cache=None):
        calls.append(inputs.shape)
        self.steps = getattr(self, "steps", 0) + 1
        return soften(super().__call__(inputs, cache)) * GAIN + self.shift
"""


def test_edited_model_code_is_another_model(tmp_path):
    def identity(name, old="", new=""):
        folder = tiny.save("llama", tmp_path / name, model_file="model.py")
        (folder / "model.py").write_text(_MODEL_FILE.replace(old, new) if old else _MODEL_FILE)
        model = load(str(folder), trust_remote_code=True)[0]
        first = digest(model)
        tiny.run(model, prompt(9))
        assert digest(model) == first  # Its counters do not count.
        return first

    edits = [("2.0", "2.5"), ("/ 3", "/ 4"), ("shift = 1", "shift = 2"), ("* GAIN", "/ GAIN")]
    edited = [identity(str(number), *edit) for number, edit in enumerate(edits)]
    assert len({identity("original"), *edited}) == 5
    assert identity("copy") == identity("comment", "GAIN = 2.0", "# Louder.\nGAIN = 2.0")


def test_functions_on_a_module_and_patches_count_by_their_code(monkeypatch):
    model, digests = tiny.build("llama"), []
    for function in (lambda x: x, lambda x: -x, mx.compile(lambda x: x * 2), mx.compile(lambda x: x * 3)):
        model.model.layers[0].mlp = function
        digests.append(digest(model))
    model = tiny.build("llama")
    digests.append(digest(model))
    monkeypatch.setattr(llama, "swiglu", lambda gate, x: gate)
    digests.append(digest(model))
    monkeypatch.setattr(llama, "swiglu", functools.partial(mx.multiply))
    digests.append(digest(model))
    monkeypatch.setattr(lm.KVCache, "update_and_fetch", lambda self, keys, values: (keys, values))
    digests.append(digest(model))
    monkeypatch.setattr(llama.MLP, "__call__", lambda self, x: x)
    assert len({*digests, digest(model)}) == 9


@pytest.mark.parametrize("family", tiny.SELF_REWRITING)
def test_a_model_that_rewrites_itself_has_one_identity(daemon, family):
    client, tokens, (fresh, used) = daemon.client(), prompt(30), (tiny.build(family) for _ in range(2))
    for model in (fresh, used):
        model.set_dtype(mx.bfloat16)
    tiny.run(used, tokens)
    store = client.for_model(fresh)
    assert store.put(tokens, tiny.run(fresh, tokens))
    assert client.for_model(used).get([*tokens, 0]).length == 30


def test_released_identities_stay_but_for_those_with_suspect_rows(monkeypatch):
    """These are the first release's digests, on mlx-lm 0.32.2, with every weight 1."""
    monkeypatch.setattr(mlx_lm, "__version__", "0.32.2")
    released = {
        "llama": "fd97ecb1d2ad8c42",
        "gemma3_text": "a4855dca60e236e8",
        "llama4": "bf1fd23d4a7a651d",
        "deepseek_v3": "ce86f6e447c695ef",
        "mamba": "11ef17d648e6e7ed",
        "qwen3_next": "2c2cdd79b7ee053c",
        "falcon_h1": "4cf23f6b7270ae55",
        "recurrent_gemma": "fc8d2ad381a1d2cb",
        "deepseek_v41": "6c58ac064db08c00",
        "phi3": "69ac16ee3d4f75ed",
    }
    for family, first in released.items():
        as_released = json.loads(json.dumps(tiny.config(family)).replace(str(1 << 20), "8192"))  # Their context then.
        model = tiny.build(family, **as_released | ({"mamba_d_state": 8} if family == "falcon_h1" else {}))
        model.update(tree_map(mx.ones_like, model.parameters()))
        is_revised = family in ("gemma3_text", "mamba", "recurrent_gemma")
        now = ModelDigest(model).reading
        former = ReleasedDigest(model, now.restless, now.weights).value
        assert former.startswith(first)
        assert released_id(model, former).startswith(first) != is_revised
    assert ModelIdentity(model, None, Ranks()).other_ids()[1:] == [former]
    retired = tiny.build("llama", rope_scaling={"type": "dynamic", "factor": 2.0})
    assert ModelIdentity(retired, None, Ranks()).other_ids()[1:] == []
