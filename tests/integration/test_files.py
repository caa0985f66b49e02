"""Prompts in files: save and load; and what import checks."""

import json
import random
import stat

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import Adam
from mlx_lm import load
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as lm
from mlx_lm.tuner.utils import linear_to_lora_layers

import tiny
from caches import assert_hit, assert_same, hybrid, noise, plain, prompt, quantized, windowed
from harness import EVERYTHING, MIB
from kvstore.format.records import Chain
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import InvalidInput
from servers import system, user

LAYOUTS = {"plain": plain, "window": windowed, "hybrid": hybrid, "4-bit": quantized}


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_layout_and_salt_moves_to_another_machine(start_daemon, tmp_path):
    here, there, file = start_daemon(), start_daemon(), tmp_path / "model.kv"
    stored = [(salt, prompt(700)[:length]) for salt in LAYOUTS for length in (300, 700)]
    for salt, tokens in stored:
        assert here.store().with_salt(salt).put(tokens, LAYOUTS[salt](tokens))
    assert here.store("other").put(prompt(300), plain(prompt(300)))
    here.restart()
    assert succeeds(here.cli("save", "model", file, "--json"))["bytes"] == file.stat().st_size
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    first, again = (succeeds(there.cli("load", file, "--json")) for _ in range(2))
    assert (first["models"], first["known_bytes"], again["new_bytes"]) == (["model"], 0, 0)
    there.kill()
    there.start()
    for salt, tokens in stored:
        assert_hit(there.store().with_salt(salt), tokens, LAYOUTS[salt](tokens))
    assert not there.store().get(prompt(700))
    assert [model["name"] for model in there.stats()["models"]] == ["model"]
    for arguments, message in (
        (("save", "model", file), "exists"),
        (("save", "modle", tmp_path / "new"), "no stored model"),
        (("save", "model", tmp_path / "no" / "folder"), "cannot write"),
        (("load", __file__), "not a file from `kvstore-cli save`"),
    ):
        done = here.cli(*arguments)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert list(tmp_path.iterdir()) == [file]


def saved_bytes(site, **target):
    return b"".join(piece.data for piece in site.client().link.save(pb.Target(name="model", **target)))


def loaded(site, data):
    return site.client().link.load(pb.FilePiece(data=data[at : at + MIB]) for at in range(0, len(data), MIB))


def test_one_prompt_goes_with_its_checkpoints_and_without_its_siblings(in_process):
    site, ours, theirs = in_process(), prompt(900), prompt(300) + prompt(700, 1)
    for tokens in (ours[:400], ours, theirs):
        assert site.store().put(tokens, windowed(tokens))
    (listed,) = (each for each in site.client().link.list("model").prompts if each.tokens == 900)
    data = saved_bytes(site, prompt=listed.id)
    site.evict(EVERYTHING)
    assert not loaded(site, data).problem
    for tokens in (ours[:400], ours):
        assert_hit(site.store(), tokens, windowed(tokens))
    assert site.store().lookup(theirs).matched == 300


def test_a_cut_or_damaged_file_loads_nothing_wrong(in_process):
    site, tokens, rng = in_process(), prompt(700), random.Random(0)
    store = site.store()
    for length in (300, 700):
        assert store.put(tokens[:length], hybrid(tokens[:length]))
    data, lengths = saved_bytes(site), set()
    for number in range(60):
        site.evict(EVERYTHING)
        at = rng.choice([rng.randrange(16, len(data)), rng.randrange(16, 900), len(data) - rng.randrange(1, 30)])
        spoiled = data[:at] if number % 2 else data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        assert "cut or damaged" in loaded(site, spoiled).problem
        lengths.add((hit := store.get(tokens, allow_full=True)).length)
        if hit:
            assert_same(hit.cache, hybrid(tokens[: hit.length]))
    assert lengths == {0, 300, 700}


def test_a_file_larger_than_ram_passes_and_one_larger_than_the_store_says_so(in_process):
    here, tokens = in_process(), prompt(1024)
    assert here.store().put(tokens, noise(1024, 32 * 1024))
    data = saved_bytes(here)
    there = in_process(budget=4 * MIB)
    assert not loaded(there, data).problem
    assert_hit(there.store(), tokens, noise(1024, 32 * 1024))
    assert "no room" in loaded(in_process(budget=4 * MIB, disk_budget=0), data).problem


def stock_file(path, model, tokens, /, **metadata):
    lm.save_prompt_cache(str(path), cache := tiny.run(model, tokens), metadata)
    return cache


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next", "deepseek_v3", "llama4", "falcon_h1"])
def test_import_refuses_another_models_file_by_name(daemon, tmp_path, family):
    tokens, theirs, exported = prompt(100), tmp_path / "stock.safetensors", tmp_path / "ours.safetensors"
    client = daemon.client()
    maker = client.for_model(tiny.model(family), name="maker")
    cache = stock_file(theirs, tiny.model(family), tokens, model="maker")
    assert maker.import_file(theirs, tokens)
    assert_hit(maker, tokens, cache)
    assert maker.export_file(exported, tokens)
    for other in (tiny.model(family, 1), tiny.model("mamba" if family == "llama" else "llama")):
        store = client.for_model(other, name="taker")
        for file in (theirs, exported):
            with pytest.raises(InvalidInput, match="made by maker, does not fit taker"):
                store.import_file(file, tokens, trust=True)
        assert store.get(tokens).reason.kind == "nothing_stored"


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_import_notices_one_other_token_late_in_the_prompt(client, tmp_path, family):
    tokens, file, store = prompt(100), tmp_path / "a.safetensors", client.for_model(tiny.model(family))
    stock_file(file, tiny.model(family), tokens)
    with pytest.raises(InvalidInput, match="other tokens"):
        store.import_file(file, [*tokens[:90], tokens[90] + 1, *tokens[91:]])


@pytest.mark.parametrize("family", ["gemma3_text", "llama4", "qwen3_next", "falcon_h1"])
def test_import_notices_one_other_token_that_the_first_layer_has_no_row_for(common_daemon, tmp_path, family):
    tokens, file, model = prompt(700), tmp_path / "a.safetensors", tiny.model(family)
    store = common_daemon.client().for_model(model)
    stock_file(file, model, tokens)
    with pytest.raises(InvalidInput, match="other tokens"):
        store.import_file(file, [*tokens[:99], tokens[99] + 1, *tokens[100:]])
    assert store.import_file(file, tokens)


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_import_refuses_rows_that_are_not_numbers(common_daemon, tmp_path, value):
    tokens, file, model = prompt(200), tmp_path / "a.safetensors", tiny.model("llama")
    cache = tiny.run(model, tokens)
    cache[1].values[:, :, 150] = float(value)
    lm.save_prompt_cache(str(file), cache)
    with pytest.raises(InvalidInput, match="not numbers"):
        common_daemon.client().for_model(model).import_file(file, tokens)


def test_nothing_is_left_out_without_a_word(daemon, tmp_path):
    tokens, whole = prompt(600), tmp_path / "whole"
    daemon.store().put(tokens, plain(tokens))
    daemon.cli("save", "model", whole)
    (tmp_path / "twice").write_bytes(whole.read_bytes() * 2)
    assert "goes on after its end" in daemon.cli("load", tmp_path / "twice").stderr
    (tmp_path / "chat.json").write_text('{"system": "Be brief.", "messages": [{"role": "user", "content": "Hi"}]}')
    assert '"system"' in daemon.cli("warm", "--model", "any", "--prompt-file", tmp_path / "chat.json").stderr


def test_a_save_says_that_it_left_out_what_was_damaged(in_process, tmp_path, monkeypatch):
    site, tokens = in_process(), prompt(600)
    site.store().put(tokens, plain(tokens))
    monkeypatch.setattr(Chain, "is_sound", lambda chain, record: record.start != 256)
    done = site.cli("save", "model", tmp_path / "file")
    monkeypatch.undo()
    assert (done.returncode, "without 3 records" in done.stderr, (tmp_path / "file").exists()) == (1, True, True)


def test_what_cannot_be_checked_needs_trust(daemon, tmp_path):
    model, tokens, file = tiny.model("mamba"), prompt(100), tmp_path / "a.safetensors"
    store, cache = daemon.client().for_model(model), stock_file(file, model, tokens)
    with pytest.raises(InvalidInput, match=r"cannot be checked.*--trust"):
        store.import_file(file, tokens)
    assert store.import_file(file, tokens, trust=True)
    assert_hit(store, tokens, cache)
    assert store.export_file(file, tokens)
    assert store.import_file(file, tokens)  # Our own files say which model made them.
    nearly = tiny.build("llama")
    nearly.model.norm.weight *= 1.01
    stock_file(file, nearly, tokens)
    other = daemon.client().for_model(nearly)
    assert other.import_file(file, tokens)
    other.export_file(file, tokens)
    with pytest.raises(InvalidInput, match="exported under other weights"):
        daemon.client().for_model(tiny.model("llama")).import_file(file, tokens)


def test_rows_from_other_steps_or_fewer_bits_pass(daemon, tmp_path):
    model, tokens, file = tiny.build("llama"), prompt(100), tmp_path / "a.safetensors"
    model.set_dtype(mx.bfloat16)
    cache = tiny.run(model, tokens[7:], tiny.run(model, tokens[:7]))
    lm.save_prompt_cache(str(file), cache)
    assert daemon.client().for_model(model).import_file(file, tokens)
    lm.save_prompt_cache(str(file), [layer.to_quantized(32, 4) for layer in cache])
    assert daemon.client().for_model(model, kv_bits=4, kv_group_size=32).import_file(file, tokens)
    lm.save_prompt_cache(str(file), [layer.to_quantized(32, 3) for layer in cache])
    coarse = daemon.client().for_model(model, kv_bits=3, kv_group_size=32)
    with pytest.raises(InvalidInput, match=r"fewer than 4 bits.*--trust"):
        coarse.import_file(file, tokens)
    assert coarse.import_file(file, tokens, trust=True)


def built_in(dtype, family="llama"):
    model = tiny.build(family)
    model.set_dtype(dtype)
    return model


def fine_tuned(model, steps):
    """Trains a LoRA on the model, with the defaults of mlx_lm.lora."""
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    optimizer, text = Adam(1e-5), mx.array([prompt(40, 3)])
    gradients = nn.value_and_grad(model, lambda: nn.losses.cross_entropy(model(text[:, :-1]), text[:, 1:]).mean())
    for _ in range(steps):
        optimizer.update(model, gradients()[1])
        mx.eval(model.parameters())
    return model


@pytest.mark.parametrize("named", ["base", "fused"])  # With an adapter, mlx_lm.cache_prompt names the base alone.
@pytest.mark.parametrize(
    ("dtype", "steps", "bits"), [("bfloat16", 5, None), ("bfloat16", 5, 4), ("float16", 5, None), ("float32", 1, None)]
)
def test_the_file_of_a_light_fine_tune_needs_trust(common_daemon, tmp_path, dtype, steps, bits, named):
    tokens, file, dtype = prompt(100), str(tmp_path / "a.safetensors"), getattr(mx, dtype)
    cache = tiny.run(fine_tuned(built_in(dtype), steps), tokens)
    lm.save_prompt_cache(file, [layer.to_quantized(32, bits) if bits else layer for layer in cache], {"model": named})
    common_daemon.evict(EVERYTHING)
    store = common_daemon.client().for_model(built_in(dtype), name="base", kv_bits=bits, kv_group_size=32)
    with pytest.raises(InvalidInput, match=rf"made by {named}, cannot be checked against base.*fine-tune.*--trust"):
        store.import_file(file, tokens)
    assert store.get(tokens).reason.kind == "nothing_stored"
    assert store.import_file(file, tokens, trust=True)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "falcon_h1"])  # The last two round by their steps.
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_file_of_a_copy_under_another_name_needs_no_trust(common_daemon, tmp_path, family, dtype):
    model, file = built_in(getattr(mx, dtype), family), str(tmp_path / "a.safetensors")
    store = common_daemon.client().for_model(model, name="/models/here")
    for length, step_size in ((20, 2048), (100, 2048), (100, 7)):
        tokens, cache = prompt(length), lm.make_prompt_cache(model)
        list(generate_step(mx.array(tokens), model, max_tokens=0, prompt_cache=cache, prefill_step_size=step_size))
        lm.save_prompt_cache(file, cache, {"model": "/models/there"})
        assert store.import_file(file, tokens)


@pytest.mark.parametrize(("family", "length"), [("llama", 100), ("gemma3_text", 20)])
def test_import_reads_mlx_ruby_lms_files(daemon, tmp_path, family, length):
    model, tokens, file = tiny.build(family), prompt(length), str(tmp_path / "ruby.safetensors")
    model.set_dtype(mx.bfloat16)
    cache, store = tiny.run(model, tokens), daemon.client().for_model(model)
    arrays = {
        f"layer.{index}.{side}": getattr(layer, side)[:, :, :length].astype(mx.float32)
        for index, layer in enumerate(cache)
        for side in ("keys", "values")
    }
    mx.save_safetensors(file, arrays | {"_meta_offsets": mx.array([length] * 2, mx.int32)})
    with pytest.raises(InvalidInput, match="does not fit"):
        daemon.client().for_model(tiny.model(family, 1)).import_file(file, tokens)
    assert store.import_file(file, tokens)
    assert_hit(store, tokens, cache)
    mx.save_safetensors(file, arrays | {"_meta_offsets": mx.array([length] * 3, mx.int32)})
    with pytest.raises(InvalidInput, match="not a whole"):
        store.import_file(file, tokens)


TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {}}}]


@pytest.mark.parametrize("form", ["text", "chat"])
def test_warm_export_and_import_read_a_prompt_alike(daemon, tmp_path, form):
    folder, text = tiny.save("qwen3_next", tmp_path / "model"), "Answer briefly. " * 9 + "Cite."
    template = folder / "chat_template.jinja"
    template.write_text("{% if tools %}{{ tools | tojson }}{% endif %}" + template.read_text())
    messages, tools = ([system(text)], None) if form == "text" else ([system(text), user("Read a.py")], TOOLS)
    (tmp_path / "prompt").write_text(
        text + "\n" if form == "text" else json.dumps({"messages": messages, "tools": tools, "system": None})
    )
    common, file = ("--model", folder, "--prompt-file", tmp_path / "prompt", "--json"), tmp_path / "a.safetensors"
    length = succeeds(daemon.cli("warm", *common))["tokens"]
    assert succeeds(daemon.cli("export", file, *common)) == {"tokens": length, "asked": length}
    daemon.evict(EVERYTHING)
    assert succeeds(daemon.cli("import", file, *common))["tokens"] == length
    model, tokenizer = load(str(folder))
    asked = tokenizer.apply_chat_template(
        messages if tools else [*messages, user("Hi")], tools=tools, add_generation_prompt=True
    )
    assert daemon.client().for_model(model).get([*asked, 5]).length == length > len(text)


def test_an_export_of_a_prompts_start_imports_again_with_that_prompt(client, tmp_path):
    tokens, file, store = prompt(100), tmp_path / "a.safetensors", client.for_model(tiny.model("qwen3_next"))
    store.prefill(tokens[:60])
    assert store.export_file(file, tokens).length == 60
    store.evict()
    assert store.import_file(file, tokens).length == 60
