"""A model whose code or data has been tampered with shares no rows with a clean one."""

import io
import os
import random
import sys
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import PIL.Image
import pytest
from mlx.utils import tree_map
from mlx_lm import load, stream_generate
from mlx_lm.models import activations, gated_delta, llama
from mlx_lm.models import cache as lm
from mlx_lm.processors.muse_spark import Processor
from mlx_lm.tuner.utils import linear_to_lora_layers

import tiny
from caches import prompt
from kvstore_client.identity import memos, packages
from kvstore_client.identity.digest import ModelDigest
from kvstore_client.models.mlx_lm import MlxLmChatModel
from kvstore_client.models.options import Media
from sweep.architectures import MLX_VLM, Architecture
from sweep.checks import without_compiling

TOKENS = prompt(40)


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Nothing is compiled, so no patch is remembered, and none may keep later tests of this process to themselves."""
    monkeypatch.setattr(memos, "_called", weakref.WeakKeyDictionary())
    with without_compiling():
        yield


def digest(model):
    return ModelDigest(model).value


def generate(store):
    responses = list(store.stream_generate(tiny.tokenizer(), TOKENS, 4))
    return [response.token for response in responses], responses[0].cached_tokens


def cold(model):
    return [response.token for response in stream_generate(model, tiny.tokenizer(), TOKENS, 4)], 0


def negated(function):
    return lambda *arguments, **options: -function(*arguments, **options)


PATCHES = {
    "a helper": ("qwen3_next", gated_delta, "compute_g", negated),
    "an operation": ("llama", mx.fast, "rope", negated),
    "a class": ("llama", llama.Attention, "__call__", negated),
    "a method of arrays": ("llama", mx.array, "reshape", negated),
    "another stock function": ("llama", llama, "swiglu", lambda _: activations.swiglu_oai),
}


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("kind", PATCHES)
def test_a_patched_model_and_a_clean_one_share_nothing(common_daemon, monkeypatch, kind, is_late):
    (family, owner, name, make), client, salt = PATCHES[kind], common_daemon.client(), f"{kind} {is_late}"
    model = tiny.build(family)
    early = client.for_model(model, salt=salt)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, make(getattr(owner, name)))
        store = early if is_late else client.for_model(model, salt=salt)
        assert generate(store) == cold(model)
        assert store.get(TOKENS).length > 30
    clean = tiny.build(family)
    assert generate(client.for_model(clean, salt=salt)) == cold(clean)
    assert store.get(TOKENS).length > 30
    assert store.identity.id == client.for_model(clean).identity.id


_HELPER = """
import os

import mlx.nn as nn

GAINS = {"mlp": 2.0}

class Gain:
    def __init__(self, value):
        self.value = value

    def of(self, x):
        return x * self.value

gain = Gain(1.0)

def rare(x):
    return x

def patch(gate, x, bias=0.0):
    if x.shape[1] > 1000:
        from identity_helper import rare
        x = rare(getattr(nn, "softsign")(x))
    return gain.of(gate) * x * GAINS["mlp"] * float(os.environ.get("IDENTITY_GAIN", 1)) + bias
"""


def test_all_that_a_patch_can_reach_counts_from_the_next_call(monkeypatch):
    helper, model = types.ModuleType("identity_helper"), tiny.build("llama")
    exec(_HELPER, vars(helper))
    monkeypatch.setitem(sys.modules, helper.__name__, helper)
    monkeypatch.setattr(llama, "swiglu", helper.patch)
    watched = ModelDigest(model)
    changes = [
        lambda: helper.GAINS.update(mlp=3.0),
        lambda: setattr(helper.gain, "value", 2.0),
        lambda: setattr(helper.Gain, "of", lambda self, x: x),
        lambda: setattr(helper, "rare", lambda x: -x),
        lambda: setattr(helper.rare, "__code__", (lambda x: x + 1).__code__),
        lambda: setattr(helper.patch, "__defaults__", (1.0,)),
        lambda: monkeypatch.setattr(nn, "softsign", nn.relu),
        lambda: monkeypatch.setenv("IDENTITY_GAIN", "2"),
        lambda: setattr(helper, "float", int),
        lambda: monkeypatch.setattr(lm.KVCache, "step", 512),
        lambda: monkeypatch.setattr(llama.MLP, "__getattr__", nn.Module.__getattr__, raising=False),
    ]
    seen = [watched.value]
    for number, change in enumerate(changes):
        change()
        assert watched.current() not in seen, number
        assert watched.value == digest(model)
        seen.append(watched.value)
    helper.unused = helper.shape = 1
    monkeypatch.setattr(llama.Model, "sanitize", lambda self, weights: weights)
    assert watched.current() == seen[-1]


def test_a_patch_that_a_compiled_function_may_remember_keeps_the_process_to_itself(monkeypatch):
    model = tiny.model("llama")
    clean = digest(model)
    with monkeypatch.context() as patch:
        patch.setattr(nn, "silu", nn.relu)
        patched = digest(model)
    assert len({clean, patched, digest(model)}) == 3


def patch_from(path, text, monkeypatch):
    module = types.ModuleType("a_patch")
    path.write_text(text)
    module.__file__ = str(path)
    exec(compile(text, path, "exec"), vars(module))
    monkeypatch.setattr(llama, "swiglu", module.patch)
    return module


_GAINS = {
    "a named tuple": "class Gain(typing.NamedTuple):\n    def __call__(self): return {}\ngain = Gain()",
    "a list": "class Gain(list):\n    def __call__(self): return {}\ngain = Gain()",
    "an enum": "class Gain(enum.Enum):\n    A = 1\n    def __call__(self): return {}\ngain = Gain.A",
    "a variable named in a global": "NAME = 'GAIN'\ndef gain(): return int(os.environ[NAME])",
    "a variable named to a helper": "def env(name): return int(os.getenv(name))\ndef gain(): return env('GAIN')",
    "a dictionary's default": "gains = collections.defaultdict(lambda: {})\ndef gain(): return gains.copy()[0]",
    "a library's array": "import pandas\ngains = pandas.Series([{}])\ndef gain(): return int(gains.sum())",
    "an array of Python's": "gains = array.array('f', [{}])\ndef gain(): return gains[0]",
    "a kernel in a closure": """
def make():
    kernel = mx.fast.metal_kernel(name="k", input_names=["a"], output_names=["b"], source="b[0] = a[0] * {};")
    return lambda gate, x: kernel and x
patch = make()""",
    "a file, read once": "@functools.cache\ndef gain(): return int(Path(__file__).with_name('gain').read_text())",
}


@pytest.mark.parametrize("kind", _GAINS)
def test_what_a_patch_gets_at_second_hand_counts(tmp_path, monkeypatch, kind):
    if "pandas" in _GAINS[kind]:
        pytest.importorskip("pandas")
    imports = "import array, collections, enum, functools, os, typing, mlx.core as mx\nfrom pathlib import Path"
    digests = []
    for gain in "23":
        monkeypatch.setattr(memos, "_THIS_PROCESS", gain)
        monkeypatch.setattr(memos, "_kernels", {})
        monkeypatch.setenv("GAIN", gain)
        (tmp_path / "gain").write_text(gain)
        text = f"{imports}\ndef patch(gate, x): return gate * x * gain()\n{_GAINS[kind].format(gain)}"
        patch_from(tmp_path / f"{gain}.py", text, monkeypatch)
        digests.append(digest(tiny.model("llama")))
    assert digests[0] != digests[1]


def test_a_large_library_that_a_patch_logs_through_counts_as_a_whole(tmp_path, monkeypatch):
    text = "from tqdm import tqdm\ndef patch(gate, x):\n    if x.shape[1] > 1000: tqdm.write('long')\n    return x"
    patch_from(tmp_path / "patch.py", text, monkeypatch)
    parts = ModelDigest(tiny.model("llama")).parts
    assert [name for name in parts if "tqdm" in name] == ["the version of tqdm", "a_patch.tqdm"]


def test_loading_another_model_changes_no_identity():
    layers = pytest.importorskip("mlx_vlm.models.switch_layers")
    model, digests = Architecture(MLX_VLM, "lfm2_vl").build(), set()
    for is_training in (True, False):
        layers.SwitchGLU(8, 8, 2).train(is_training)  # Its activation is a default argument.
        digests.add(digest(model))
    assert len(digests) == 1


def test_a_metal_kernel_counts_by_the_code_that_makes_it(tmp_path, monkeypatch):
    source = """
import mlx.core as mx

def make():
    return mx.fast.metal_kernel(name="k", input_names=["a"], output_names=["b"], source="b[0] = a[0] * 2;")

kernel = make()

def patch(gate, x):
    return kernel if x.shape[1] > 1000 else gate * x
"""

    def identity(name, text):
        return patch_from(tmp_path / f"{name}.py", text, monkeypatch), ModelDigest(tiny.model("llama"))

    edited = identity("edited", source.replace("* 2", "* 3"))[1].value
    copied = identity("copied", f"# A copy.\n{source}")[1].value
    module, watched = identity("original", source)
    assert edited != watched.value == copied
    module.kernel = module.make()  # For all that can be seen of it, it is another.
    assert watched.current() != copied


def test_code_that_was_edited_after_its_import_is_not_taken_for_the_edit(tmp_path, monkeypatch):
    path, digests = tmp_path / "patch.py", []
    first, second = (f"def patch(gate, x):\n    return gate {sign} x\n" for sign in "+-")
    path.write_text(second)
    for running in (first, second):
        namespace = {"__name__": "patch"}
        exec(compile(running, path, "exec"), namespace)
        monkeypatch.setattr(llama, "swiglu", namespace["patch"])
        digests.append(digest(tiny.model("llama")))
    assert digests[0] != digests[1]


def test_code_that_cannot_be_followed_counts_by_the_engines_version(monkeypatch):
    def on_two_versions():
        for version in ("1", "2"):
            monkeypatch.setattr(packages, "release_with_edits", lambda engine, version=version: version)
            yield digest(tiny.model("llama"))

    assert len(set(on_two_versions())) == 1
    monkeypatch.setattr(llama, "swiglu", lambda gate, x: __import__("operator").mul(gate, x))
    assert len(set(on_two_versions())) == 2


def test_another_image_processor_gives_an_image_other_ids(tmp_path):
    tokenizer, picture = load(str(tiny.save_vision_model(tmp_path / "model")), trust_remote_code=True)[1], io.BytesIO()
    PIL.Image.new("RGB", (28, 28), "red").save(picture, "PNG")
    first, same, other = (
        MlxLmChatModel(tokenizer, None, processor).encode("a<|patch|>", [Media("image", picture.getvalue())], {}, True)
        for processor in (Processor(), Processor(), Processor(image_mean=(0.4, 0.4, 0.4)))
    )
    assert first.ids.tolist() == same.ids.tolist() != other.ids.tolist()


def test_under_dropout_nothing_is_stored(daemon):
    model, client = tiny.build("llama"), daemon.client()
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 20.0, "dropout": 0.5})
    model.update(tree_map(lambda array: array + 0.05, model.trainable_parameters()))
    model.eval()
    store = client.for_model(model)
    model.train()
    assert [generate(store)[1] for _ in range(2)] == [0, 0]
    assert "random" in store.put(TOKENS, tiny.run(model, TOKENS)).problem
    assert client.flush() and client.stats()["models"] == []
    model.eval()
    assert generate(store) == cold(model)
    assert generate(store)[1] > 30


@pytest.mark.parametrize("draw", [random.random, lambda: np.random.rand(), lambda: mx.random.uniform()])
def test_a_patch_that_draws_random_numbers_stores_nothing(monkeypatch, draw):
    monkeypatch.setattr(llama, "swiglu", lambda gate, x: gate * x * draw())
    assert "random" in ModelDigest(tiny.model("llama")).step_rule.unstorable


def test_a_numpy_write_to_a_whole_weight_is_noticed(common_daemon):
    model, client = tiny.build("llama"), common_daemon.client()
    store = client.for_model(model, salt="numpy")
    np.asarray(model.model.layers[0].self_attn.v_proj.weight)[:] *= -1
    assert generate(store) == cold(model)
    clean = tiny.build("llama")
    assert generate(client.for_model(clean, salt="numpy")) == cold(clean)


def test_mlx_vlms_private_settings_count():
    pytest.importorskip("mlx_vlm")
    model = Architecture(MLX_VLM, "qwen2_vl").build()
    watched = ModelDigest(model)
    before = watched.value
    for layer in model.modules():
        if "_inv_freq" in layer:
            layer._inv_freq = layer._inv_freq * 2
    assert before != watched.current() == digest(model)


def test_other_experts_on_disk_count_though_their_sizes_and_times_are_equal(tmp_path):
    offload, digests = pytest.importorskip("mlx_vlm.moe_offload"), []
    for value in (1, 2):
        path = tmp_path / str(value) / "experts/layer_0.safetensors"
        path.parent.mkdir(parents=True)
        path.parent.with_name("offload_index.json").write_text('{"num_experts": 1}')
        mx.save_safetensors(str(path), {f"e0.{name}_proj.weight": mx.full((4, 4), value) for name in ("gate", "up")})
        os.utime(path, ns=(0, 0))
        model = Architecture(MLX_VLM, "llama").build()
        model.experts = offload.ExpertStore(str(path.parent.parent), expert_cache_bytes=1)
        digests.append(digest(model))
        model.experts.get_many(0, [])
        assert digest(model) == digests[-1]
    assert digests[0] != digests[1]
