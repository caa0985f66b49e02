"""What stays warm when the engine is upgraded, and what release 0.2.0.dev0 stored."""

import json
import shutil
import tarfile
import types
import weakref
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm import stream_generate
from mlx_lm.models import gated_delta, llama

import released_models
import tiny
from caches import prompt, quantized
from harness import TESTS, InProcess, python, until
from kvstore.format.records import model_id
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.identity import memos, reach
from kvstore_client.identity.released import ReleasedDigest, released_id
from kvstore_client.identity.weights import Weights
from kvstore_client.tensors.snapshot import Snapshot
from kvstore_client.tokens import as_tokens
from released_models import TOKENS, build
from servers import Server, VlmServer, user
from sweep import samples, upgrades
from sweep.architectures import MLX_LM, MLX_VLM, Architecture
from sweep.checks import without_compiling
from team import ONE_SEAWEED


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Nothing is compiled, so no patch is remembered, and none may keep later tests of this process to themselves."""
    monkeypatch.setattr(memos, "_called", weakref.WeakKeyDictionary())
    with without_compiling():
        yield


def generate(store, tokens=TOKENS):
    responses = list(store.stream_generate(tiny.tokenizer(), tokens, 4))
    return [response.token for response in responses], responses[0].cached_tokens


def cold(model, tokens=TOKENS):
    return [response.token for response in stream_generate(model, tiny.tokenizer(), tokens, 4)]


def assert_warm(store, tokens=TOKENS, at_least=20):
    words, cached = generate(store, tokens)
    assert (words, cached >= at_least) == (cold(store.identity.model, tokens), True)


# ---- Another release of mlx-lm ----

_EDITS = {
    "_version.py": (mlx_lm.__version__, "99.0.0"),
    # Its layout, its comments, its annotations, and code that only loading runs.
    "models/llama.py": ("class MLP(nn.Module):\n", '# New.\n\n\nclass MLP(nn.Module):\n    """New."""\n\n'),
    "models/base.py": ("    N: int,\n", "    N: 'Length',  # New.\n"),
    "models/qwen3_next.py": ("def sanitize(self, weights):\n", "def sanitize(self, weights):\n        print()\n"),
    "models/ssm.py": ("    dtx = dt.reshape", "    dt = dt * 2\n    dtx = dt.reshape"),
    "models/gemma3_text.py": (
        "        B, L, _ = x.shape\n",
        "        B, L, _ = x.shape\n        if cache is not None and cache.offset > 5000:\n            x = -x\n",
    ),
}
_ON_THE_OTHER_RELEASE = """
import json, sys, mlx.core as mx, tiny
from caches import prompt, quantized
from kvstore_client import Client

mx.disable_compile()
with Client(sys.argv[1]) as client:
    hits = {name: client.for_model(tiny.build(name), name=name).get([*prompt(20), 0]) for name in sys.argv[2:]}
print(json.dumps({name: [hit.length, hit.reason] for name, hit in hits.items()}))
"""


def test_a_new_release_starts_cold_only_the_models_whose_code_it_changes(in_process, tmp_path):
    site, families = in_process(), ["llama", "qwen3_next", "falcon_h1", "gemma3_text"]
    for family in families:
        assert site.client().for_model(tiny.model(family), name=family).prefill(prompt(20))
    package = shutil.copytree(Path(mlx_lm.__file__).parent, tmp_path / "mlx_lm")
    for name, (old, new) in _EDITS.items():
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))
    found = json.loads(python(_ON_THE_OTHER_RELEASE, site.address, *families, cwd=tmp_path).communicate()[0])
    assert {name: length for name, (length, _) in found.items()} == dict(zip(families, [20, 20, 0, 0], strict=True))
    assert found["falcon_h1"][1].endswith(f"since mlx-lm {mlx_lm.__version__}: mlx_lm.models.ssm.ssm_attn")
    assert "mlx_lm.models.gemma3_text.Attention.__call__" in site.cli("misses").stdout


def test_the_comparison_of_releases_finds_a_stale_hit_and_a_function_that_is_not_counted(monkeypatch):
    old = samples.sample(Architecture(MLX_LM, "llama"))
    assert (old["missed"], old["patch"], upgrades.stale_hits({"llama": old}, {"llama": old})) == ([], None, [])
    assert upgrades.stale_hits({"llama": old}, {"llama": old | {"rows": "other"}}) == ["llama"]
    monkeypatch.setattr(reach, "_NEVER_COMPUTES", {"__call__"})
    assert "Attention.__call__" in samples.sample(Architecture(MLX_LM, "llama"))["missed"]


def negated(function):
    return lambda *arguments, **options: -function(*arguments, **options)


def upgrade(monkeypatch):
    """Stands for a release that changes every model's code."""
    monkeypatch.setattr(mlx_lm, "__version__", "99.0.0")
    monkeypatch.setattr(mx.fast, "rms_norm", negated(mx.fast.rms_norm))


def test_what_an_upgrade_has_outdated_leaves_first(in_process, monkeypatch):
    site = in_process()
    bystander, old = (site.client().for_model(tiny.model(name), name=name) for name in ("gemma3_text", "llama"))
    assert bystander.prefill(prompt(300)) and old.prefill(prompt(300)) and old.get(prompt(300)) and site.flush()
    upgrade(monkeypatch)
    site.client().for_model(tiny.model("llama"), name="llama")
    site.core.disk_thread.call(lambda: None)
    assert site.flush()
    evicted = site.core.disk_thread.call(lambda: site.core.tiers.ssd.evict(lambda record: True))
    assert evicted[0].root in site.core.usage_by_model.roots(model_id(old.scope.model))


def open_with_tokenizer(site, model, folder):
    store = site.client().for_model(model)
    store.identity.note_tokenizer(types.SimpleNamespace(name_or_path=folder))
    return store, site.client().link.outdated(store.current_scope().model).prompts


def test_a_model_that_stays_warm_takes_no_pins_from_another_of_its_weights(in_process, saved, monkeypatch):
    site, models = in_process(), [tiny.model("llama"), tiny.build("llama", rope_theta=5e5)]
    for model in models:
        store, _ = open_with_tokenizer(site, model, saved("llama"))
        assert store.prefill(prompt(20))
    assert store.pin(prompt(20))
    site.stop()
    site.start()
    monkeypatch.setattr(mlx_lm, "__version__", "99.0.0")
    open_with_tokenizer(site, models[0], saved("llama"))
    assert any(each.pinned for each in site.client().link.list(model_id(store.scope.model)).prompts)


def test_the_other_engine_is_no_upgrade(in_process, saved):
    site, folder = in_process(), saved("llama")
    store, _ = open_with_tokenizer(site, mlx_lm.load(str(folder))[0], folder)
    assert store.prefill(prompt(20)) and store.pin(prompt(20))
    other, outdated = open_with_tokenizer(site, pytest.importorskip("mlx_vlm.utils").load_model(folder), folder)
    assert not outdated
    assert "changed" not in other.get(prompt(20)).reason


# ---- What release 0.2.0.dev0 stored ----


@pytest.fixture
def released(monkeypatch):
    """A store of that release, on the version of mlx-lm that wrote it. Its other files lie beside it."""
    monkeypatch.setattr(mlx_lm, "__version__", "0.32.2")
    site = InProcess()
    site.stop()
    shutil.rmtree(site.dir)
    with tarfile.open(TESTS / "data/models-b0e0f55.tar.gz") as tar:
        tar.extractall(site.folder, filter="data")
    site.start()
    yield site
    site.remove()


def load(site, path):
    assert not site.client().link.load(iter([pb.FilePiece(data=path.read_bytes())])).problem


def test_it_stays_warm_with_its_pins_quota_and_names_through_a_later_upgrade(released, monkeypatch):
    for version in ("0.32.2", "99.0.0"):
        monkeypatch.setattr(mlx_lm, "__version__", version)
        client = released.client()
        for family in released_models.CONFIGS:
            assert_warm(client.for_model(build(family)))
        assert_warm(client.for_model(build("llama"), draft_model=build("llama", 1)))
        assert client.flush()
        assert sorted(each["name"] for each in client.stats()["models"]) == sorted(
            f"my {each}" for each in released_models.CONFIGS
        )
        assert any(each.pinned for each in client.link.list("my llama").prompts)
        (quota,) = client.link.quota(pb.QuotaRequest()).quotas
        assert (quota.id, quota.bytes) == (
            model_id(client.for_model(build("llama")).scope.model),
            released_models.QUOTA,
        )
        client.close()
        released.stop()
        released.start()
    assert released.client().for_model(build("llama")).evict().records
    assert len(released.stats()["models"]) == 2


@pytest.mark.parametrize(
    ("family", "owner", "name", "make"),
    [
        ("qwen3_next", gated_delta, "compute_g", negated),
        ("qwen3_next", gated_delta, "gated_delta_ops", lambda _: gated_delta.gated_delta_kernel),
        ("qwen3_next", gated_delta, "_ENABLE_GDN_PACKED", lambda value: not value),
        ("llama", mx.fast, "rope", negated),
        ("llama", mx, "expand_dims", lambda _: mx.squeeze),
        ("llama", llama, "create_attention_mask", lambda _: mlx_lm.models.base.create_ssm_mask),
    ],
)
def test_a_patched_model_neither_reads_nor_takes_it(released, monkeypatch, family, owner, name, make):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, make(getattr(owner, name)))
        assert not released.client().for_model(build(family)).get(TOKENS)
    assert_warm(released.client().for_model(build(family)))


def test_a_model_that_is_patched_later_writes_nothing_into_it(released, monkeypatch):
    store, longer = released.client().for_model(build("llama")), [*TOKENS, *prompt(20)]
    with monkeypatch.context() as patch:
        patch.setattr(llama.Attention, "__call__", negated(llama.Attention.__call__))
        assert generate(store, longer) == (cold(store.identity.model, longer), 0)
    assert generate(store, longer) == (cold(store.identity.model, longer), len(TOKENS))


def test_nor_does_one_whose_compiled_functions_may_remember_a_patch(released, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mx, "sigmoid", negated(mx.sigmoid))
        released.client().for_model(build("llama"))
    assert not released.client().for_model(build("llama")).get(TOKENS)


def test_another_version_of_mlx_does_not_take_it_again(released, monkeypatch):
    assert released.client().for_model(build("llama")).get(TOKENS)
    monkeypatch.setattr(reach, "version_behind", lambda module: "99" if module.startswith("mlx") else "")
    assert "the version of mlx" in released.client().for_model(build("llama")).get(TOKENS).reason


def test_a_worker_that_started_without_the_daemon_finds_it(released):
    released.stop()
    store = released.client().for_model(build("llama"))
    released.start()
    assert_warm(store)


def test_its_files_load_and_import(released, in_process):
    site = in_process()
    store = site.client().for_model(build("llama"))
    assert not store.get(TOKENS)
    load(site, released.folder / "llama.kvstore")
    assert_warm(store)
    assert len(site.stats()["models"]) == 1
    assert store.with_salt("import").import_file(released.folder / "llama.safetensors", TOKENS)


def test_its_file_loads_into_a_store_that_is_in_use_and_one_evict_takes_both(released, in_process):
    site, other, longer = in_process(), prompt(30), [*TOKENS, *prompt(300)]
    for by_name in (True, False):
        assert site.client().for_model(build("llama"), name="my llama").prefill(other)
        load(site, released.folder / "llama.kvstore")
        client = site.client(live_bytes=0)
        store = client.for_model(build("llama"), name="my llama")
        assert store.pin(TOKENS) and store.get(other)
        assert_warm(store, longer)
        assert client.flush() and store.get(longer).length == len(longer) - 1
        assert site.evict(pb.EvictRequest(target=pb.Target(name="my llama"))).records if by_name else store.evict()
        assert site.stats()["models"] == []


@ONE_SEAWEED
def test_it_stays_warm_in_a_bucket(released, weed, start_daemon):
    flags = "--shared", weed.new_url(), "--shared-key", "none"
    first = start_daemon(*flags, env=weed.env)
    load(first, released.folder / "llama.kvstore")
    assert first.flush()
    assert start_daemon(*flags, env=weed.env).client().for_model(build("llama")).get(TOKENS).tier == "shared"


def test_one_of_mlx_vlms_models_takes_it_only_with_its_private_settings_as_they_were(in_process):
    pytest.importorskip("mlx_vlm")
    site, (clean, changed) = in_process(), (Architecture(MLX_VLM, "qwen2_vl").build() for _ in range(2))
    rotary = next(layer for layer in changed.modules() if "_inv_freq" in layer)
    rotary._inv_freq = rotary._inv_freq * 2
    (former_id,) = {ReleasedDigest(model, (), Weights()).value for model in (clean, changed)}
    assert site.store(former_id).put(TOKENS, tiny.run(tiny.model("llama"), TOKENS))
    mx.random.seed(5)
    assert [site.client().for_model(model).identity.id == former_id for model in (changed, clean)] == [False, True]
    assert mx.random.uniform().item() == (mx.random.seed(5) or mx.random.uniform().item())


def test_a_model_with_code_of_its_own_keeps_the_id_that_it_had(in_process, tmp_path):
    folder = tiny.save_vision_model(tmp_path / "model")
    site, model = in_process(), mlx_lm.load(str(folder), trust_remote_code=True)[0]
    former_id = released_id(model, ReleasedDigest(model, (), Weights()).value)
    assert site.store(former_id).put(TOKENS, tiny.run(model, TOKENS))
    assert_warm(site.client().for_model(model))


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_serve_computes_outdated_pinned_prompts_and_system_prompts_again(common_daemon, saved, monkeypatch, family):
    folder, client, document = saved(family), common_daemon.client(), prompt(150)
    model, tokenizer = mlx_lm.load(str(folder))
    system = {"role": "system", "content": "You are an agent. " * 8}
    with monkeypatch.context() as patch:
        upgrade(patch)  # Which of the two releases is the later does not matter.
        old = client.for_model(model)
        for store in (old, old.with_salt("a tenant")):
            list(store.stream_generate(tokenizer, tokenizer.apply_chat_template([system, user("Hello. " * 9)]), 1))
        assert old.prefill(document) and old.pin(document, expires="1h") and client.flush()
        old_id = model_id(old.scope.model)
    with Server(folder, address=common_daemon.address) as server:
        new = client.for_model(model)
        until(lambda: server.log.count("again after the upgrade") == 2, 60)
        until(lambda: any(each.pinned for each in client.link.list(model_id(new.scope.model)).prompts))
        assert not any(each.pinned for each in client.link.list(old_id).prompts)
        assert_warm(new, [*document, 5], at_least=len(document))
        words, _, cached = server.chat([system, user("Another question.")])
        assert len(system["content"]) < cached < len(system["content"]) + 30
        assert server.chat([system, user("Another question.")], cache_salt="cold")[::2] == (words, 0)
        assert not new.with_salt("a tenant").lookup(tokenizer.apply_chat_template([system])).matched


def test_mlx_vlms_server_computes_a_pinned_quantized_prompt_again(common_daemon, tmp_path, monkeypatch):
    mlx_vlm = pytest.importorskip("mlx_vlm")
    import tiny_vlm

    folder, client, document = tiny_vlm.save("llama", tmp_path / "model"), common_daemon.client(), prompt(150)
    with monkeypatch.context() as patch:
        upgrade(patch)
        patch.setattr(mlx_vlm, "__version__", "99.0.0")
        model, tokenizer = mlx_vlm.load(str(folder))
        old = client.for_model(model)
        old.identity.note_tokenizer(tokenizer)
        old.settle()
        scope = old.scope
        scope.model.settings = "kv_bits=8 kv_group_size=32"
        assert scope.send(as_tokens(document), Snapshot(scope.describe(quantized(document), len(document))))
        client.link.pin(pb.PinRequest(target=pb.Target(model=scope.model), seconds=3600))
    flags = ("--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0)
    with VlmServer(folder, *flags, address=common_daemon.address) as server:
        until(lambda: "again after the upgrade" in server.log)
        assert server.complete([*map(int, document), 5]).cached_tokens == len(document)
