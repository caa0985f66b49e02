"""mlx-vlm's cache classes, its models' identity, and the manager for its generate functions."""

import ast
import copy
import importlib
import re
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import PIL.Image
import pytest

import tiny_vlm
from caches import prompt, rows
from kvstore_client import InvalidInput
from kvstore_client.codecs.vlm import CODECS, WholeCodec
from tiny_vlm import mlx_vlm

vlm = importlib.import_module("mlx_vlm.models.cache")
StoreAPCManager = importlib.import_module("kvstore_client.vlm").StoreAPCManager

WITHOUT_A_CODEC = {
    "turboquant.HybridQuantKVCache": "its server cannot run on it",
    "models.unlimited_ocr.dash.DashKVCache": "its layers share state, which depends on the whole prompt",
    "models.unlimited_ocr.dash.DashQuantizedKVCache": "likewise",
    "models.unlimited_ocr.language.RingSlidingKVCache": "what it keeps depends on where the prompt ended",
}
NOT_OF_A_PROMPT = r"vision_cache|server\.|tests\.|models\.(depth_pro|flux|minimax_h3|muse_spark\.audio|qwen_image)"


def cache_classes():
    package = Path(mlx_vlm.__file__).parent
    for path in package.rglob("*.py"):
        text, module = path.read_text(), ".".join(path.relative_to(package).with_suffix("").parts)
        if re.search(r"^class .*Cache\b", text, re.MULTILINE) and not re.match(NOT_OF_A_PROMPT, module):
            for node in ast.parse(text).body:
                names = [node.name, *map(ast.unparse, node.bases)] if isinstance(node, ast.ClassDef) else []
                if any(name.endswith("Cache") for name in names) and not re.search("^_|Batch", node.name):
                    yield f"{module}.{node.name}"


def test_every_class_has_a_codec_or_a_reason():
    assert set(cache_classes()) == {*CODECS, *WITHOUT_A_CODEC}


def class_at(path):
    module, _, name = f"mlx_vlm.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def step(layer, tokens, start):
    """What attention would see."""
    keys, values = (rows(tokens, salt)[:, :, start:] for salt in (0, 1))
    if hasattr(layer, "maybe_trim_front"):
        layer.maybe_trim_front()
    seen = layer.update_and_fetch(keys, values)
    if hasattr(layer, "with_sink"):
        seen = layer.with_sink(seen[0].shape[2])
    return layer.dequantize() if hasattr(layer, "key_codec") else seen


def flat(value):
    if isinstance(value, mx.array):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, list | tuple):
        return type(value) if isinstance(value, list) else tuple, [flat(each) for each in value]
    return (type(value), flat(sorted(vars(value).items()))) if hasattr(value, "__dict__") else value


ARGUMENTS = {
    "Rotating": [(48,)],
    "Chunked": [(48,)],
    "Sink": [(None,), (48,)],
    "Turbo": [(4,), (3.5,)],
    "Static": [(512,)],
}
WITH_ROWS = [
    (path, arguments)
    for path, codec in CODECS.items()
    if codec is not WholeCodec or re.search("Rotating|Static|QSA|MiniMax", path)
    if not re.search("Arrays|List", path)
    for arguments in next((given for word, given in ARGUMENTS.items() if word in path), [()])
]


@pytest.mark.parametrize(("path", "arguments"), WITH_ROWS)
def test_a_restored_layer_goes_on_as_the_original_does(common_daemon, path, arguments):
    store, tokens, layer = common_daemon.store(f"{path}{arguments}"), prompt(330), class_at(path)(*arguments)
    for start, end in ((0, 200), (200, 299), (299, 300)):
        step(layer, tokens[:end], start)
    assert store.put(tokens[:300], [layer])
    (restored,) = store.get(tokens).cache
    assert type(restored) is type(layer)
    for start, end in ((300, 301), (301, 320), (320, 321)):
        assert flat(step(restored, tokens[:end], start)) == flat(step(layer, tokens[:end], start))


@pytest.mark.parametrize("path", [path for path, codec in CODECS.items() if codec is WholeCodec])
def test_a_layer_that_is_stored_whole_keeps_every_attribute(common_daemon, path):
    cls = class_at(path)
    store, layer = common_daemon.store(path), cls(4) if re.search("Pooling|Rotating|Static|V41", path) else cls()
    for name, value in vars(layer).items():
        if value is None and "speculation" not in name:
            setattr(layer, name, mx.random.normal((1, 2, 3, 4)))
    layer.more = [1.5, ("text", None, mx.arange(3)), True]
    for each in (layer, getattr(layer, "kv_cache", None)):
        if each is not None and "offset" in vars(each):
            each.offset = 3
            if each is not layer:
                each.keys = each.values = mx.ones((1, 2, 256, 4)) * (mx.arange(256) < 3)[:, None]
    assert store.put([5, 6, 7], [layer])
    assert flat(store.get([5, 6, 7, 8]).cache) == flat([layer])
    layer.more = object()
    with pytest.raises(InvalidInput, match="holds a object"):
        store.put([5, 6, 8], [layer])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("vlm")
    return {family: str(tiny_vlm.save(family, root / family)) for family in tiny_vlm.CONFIGS}


@pytest.mark.parametrize("family", tiny_vlm.CONFIGS)
def test_get_and_put(client, folders, family):
    model, tokens = mlx_vlm.load(folders[family])[0], prompt(300)
    store, cache = client.for_model(model), vlm.make_prompt_cache(model.language_model)
    model.language_model(mx.array([tokens]), cache=cache)
    assert store.put(tokens, cache)
    hit = client.for_model(model).get([*tokens, 9])
    assert [type(layer) for layer in hit.cache] == [type(layer) for layer in cache]
    ours, theirs = (
        model.language_model(mx.array([hit.rest]), cache=each) for each in (hit.cache, copy.deepcopy(cache))
    )
    assert mx.array_equal(ours.logits, theirs.logits).item()
    with pytest.raises(InvalidInput, match="StoreAPCManager"):
        store.prefill(tokens)


def test_identity_follows_weights_and_code_but_not_the_last_prompt(client, folders, monkeypatch):
    model, processor = mlx_vlm.load(folders["qwen3_5"])
    store = client.for_model(model)
    first = store.current_scope().key
    mlx_vlm.generate(model, processor, chat(model, processor, "Hello", 1), [tiny_vlm.picture(0)], max_tokens=2)
    assert store.current_scope().key == client.for_model(model).scope.key == first
    model.vision_tower.set_dtype(mx.bfloat16)
    assert store.current_scope().key != first
    monkeypatch.setattr(mlx_vlm, "__version__", "99")
    assert client.for_model(mlx_vlm.load(folders["qwen3_5"])[0]).scope.key == first
    monkeypatch.setattr(type(model.vision_tower.blocks[0]), "__call__", lambda self, x, **_: x)
    assert client.for_model(mlx_vlm.load(folders["qwen3_5"])[0]).scope.key != first


def chat(model, processor, messages, num_images=0):
    return mlx_vlm.apply_chat_template(processor, model.config, messages, num_images=num_images)


@pytest.mark.parametrize("family", tiny_vlm.CONFIGS)
def test_generate_hits_on_the_next_turn_and_is_the_cold_one(common_daemon, folders, family):
    model, processor = mlx_vlm.load(folders[family])
    manager = StoreAPCManager(common_daemon.client().for_model(model, salt="manager"))

    def ask(text, seed, **options):
        pictures = None if family == "llama" else [tiny_vlm.picture(seed)]
        ours, cold = (
            mlx_vlm.generate(model, processor, text, pictures, max_tokens=8, temperature=0, **options, **more)
            for more in ({"apc_manager": manager}, {})
        )
        assert (ours.text, mx.allclose(ours.logprobs, cold.logprobs, atol=1e-3).item()) == (cold.text, True)
        return ours

    text = chat(model, processor, "Tell me more. " * 20, family != "llama")
    first = ask(text, 0)
    text += f"{first.text}\n[user]Go on.\n[assistant]"
    assert ask(text, 0).cached_tokens == first.total_tokens
    assert ask(text, 0, apc_tenant="other").cached_tokens == 0
    assert ask(text, 0, apc_tenant="other").cached_tokens > first.total_tokens
    assert family == "llama" or ask(text, 2).cached_tokens == 0


@pytest.mark.parametrize("family", tiny_vlm.CONFIGS)
def test_batch_generate_computes_a_shared_start_once(daemon, folders, family):
    model, processor = mlx_vlm.load(folders[family])
    client, prompts = daemon.client(), ["A long report. " * 30 + question for question in ("Who?", "And why so?", "Hm")]
    options = {"max_tokens": 6}
    cold = [mlx_vlm.batch_generate(model, processor, prompts=[each], **options).texts[0] for each in prompts]
    for _ in range(2):
        manager = StoreAPCManager(client.for_model(model))
        assert mlx_vlm.batch_generate(model, processor, prompts=prompts, apc_manager=manager, **options).texts == cold
        assert client.flush()
        daemon.restart()
        assert client.misses["nothing_stored"] == 1


def test_a_manager_without_cache_write_hits_and_stores_nothing(common_daemon, folders):
    model, processor = mlx_vlm.load(folders["llama"])
    client, text = common_daemon.client(), chat(model, processor, "Tell me more.")
    store = client.for_model(model, salt="cache_write")

    def cached(cache_write):
        manager = StoreAPCManager(store, cache_write=cache_write)
        mlx_vlm.batch_generate(model, processor, prompts=["Tell me more."], apc_manager=manager, max_tokens=2)
        return mlx_vlm.generate(model, processor, text, max_tokens=2, apc_manager=manager).cached_tokens

    assert (cached(False), cached(False), store.evict().records) == (0, 0, 0)
    cached(True)
    assert cached(False)


def test_each_picture_of_a_batch_keeps_its_own_features(common_daemon, folders):
    model, processor = mlx_vlm.load(folders["qwen3_vl"])
    manager = StoreAPCManager(common_daemon.client().for_model(model, salt="batch"))

    def ask(seeds, **options):
        images, prompts = [tiny_vlm.picture(seed) for seed in seeds], ["What is that over there?"] * len(seeds)
        return mlx_vlm.batch_generate(model, processor, images=images, prompts=prompts, max_tokens=12, **options).texts

    cold = [*ask([0]), *ask([2])]
    assert ask([0, 2], apc_manager=manager) == cold
    assert ask([2], apc_manager=manager) == ask([2], apc_manager=manager, apc_tenant="other") == cold[1:]


def test_penalties_see_the_whole_prompt_and_a_pictures_shape_counts(common_daemon, folders):
    model, processor = mlx_vlm.load(folders["qwen3_vl"])
    manager = StoreAPCManager(common_daemon.client().for_model(model, salt="penalties"))
    text = chat(model, processor, "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ", 1)
    options = {"max_tokens": 8, "temperature": 0, "presence_penalty": 3.0, "presence_context_size": 100}
    for size, is_hit in (((64, 256), False), ((64, 256), True), ((256, 64), False)):
        ours, cold = (
            mlx_vlm.generate(model, processor, text, [PIL.Image.new("RGB", size)], **options, **more)
            for more in ({"apc_manager": manager}, {})
        )
        assert (ours.text, ours.cached_tokens > 0) == (cold.text, is_hit)


@pytest.mark.parametrize("earlier", ["", "What the caller has said before. " * 3])
def test_a_cache_of_the_callers_is_neither_stored_nor_replaced(daemon, folders, earlier):
    model, processor = mlx_vlm.load(folders["llama"])
    manager, text = StoreAPCManager(daemon.client().for_model(model)), "Tell me more. " * 9

    def ask(**options):
        return mlx_vlm.generate(model, processor, text, max_tokens=8, **options)

    def go_on(**options):
        cache = vlm.make_prompt_cache(model.language_model)
        if earlier:
            mlx_vlm.generate(model, processor, earlier, max_tokens=1, prompt_cache=cache)
        return ask(prompt_cache=cache, **options).text, cache[0].offset

    assert go_on(apc_manager=manager) == go_on()
    assert ask(apc_manager=manager).text == ask().text
    assert go_on(apc_manager=manager) == go_on()


def test_positions_of_the_callers_are_not_stored(daemon, folders):
    model, processor = mlx_vlm.load(folders["qwen3_vl"])
    manager, text = StoreAPCManager(daemon.client().for_model(model)), "Tell me more. " * 9
    positions = mx.broadcast_to(2 * mx.arange(len(text) + 8), (3, 1, len(text) + 8))
    mlx_vlm.generate(model, processor, text, max_tokens=1, position_ids=positions, apc_manager=manager)
    assert mlx_vlm.generate(model, processor, text, max_tokens=1, apc_manager=manager).cached_tokens == 0


def test_the_manager_refuses_what_does_not_fit(client, folders):
    model, processor = mlx_vlm.load(folders["llama"])
    with pytest.raises(InvalidInput, match="for_model"):
        StoreAPCManager(client.for_id("model"))
    manager = StoreAPCManager(client.for_model(model))
    mlx_vlm.generate(model, processor, "Some text. " * 5, max_tokens=2, apc_manager=manager)
    with pytest.raises(InvalidInput, match="quantizes otherwise"):
        mlx_vlm.generate(model, processor, "Some text. " * 5, apc_manager=manager, kv_bits=8, kv_group_size=32)
    for options in ({"max_kv_size": 32}, {"kv_bits": 3.5, "kv_quant_scheme": "turboquant"}):
        with pytest.raises(InvalidInput, match=r"max_kv_size=32|quantizes otherwise"):
            mlx_vlm.generate(model, processor, "Never seen before.", apc_manager=manager, max_tokens=1, **options)
    eight_bits = StoreAPCManager(client.for_model(model, kv_bits=8, kv_group_size=32, quantized_kv_start=0))
    with pytest.raises(InvalidInput, match="quantizes otherwise"):
        options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0, "kv_value_bits": 4}
        mlx_vlm.generate(model, processor, "Never seen before.", apc_manager=eight_bits, max_tokens=1, **options)
    with pytest.raises(InvalidInput, match="another model"):
        mlx_vlm.generate(*mlx_vlm.load(folders["llama"]), "Some text.", apc_manager=manager)


def test_a_process_that_does_not_use_it_does_not_import_it(daemon):
    code = "import sys, kvstore_client as k; k.Client(sys.argv[1]).for_id('a').get([1]); exit('mlx_vlm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, daemon.address]).returncode == 0
