"""What the store saved, and the names by which people find its models."""

import datetime
import json
import urllib.request

import pytest
from mlx_lm import load

import tiny
from caches import plain, prompt, windowed
from harness import free_port, until
from kvstore.engine import savings
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.identity import names

FIGURES = ("tokens_asked", "tokens_reused", "seconds_saved")


def figures(facts):
    return [facts[name] for name in FIGURES]


def report(client, name, **fields):
    request = pb.ReportRequest(model=pb.Model(id=name), **fields)
    client.connection.call(lambda stub: stub.Report, request)


def last(responses):
    return list(responses)[-1]


def test_live_hits_count_and_the_figures_outlast_a_restart_and_a_kill(start_daemon):
    port = free_port()
    daemon = start_daemon("--metrics", port)
    client, tokens, asked, reused = daemon.client(), prompt(400), 0, 0
    store = client.for_model(tiny.model("gemma3_text"), name="a name that a port must not show")
    for turn in range(4):
        responses = list(store.stream_generate(tiny.tokenizer(), tokens, 3))
        asked, reused = asked + len(tokens), reused + responses[-1].cached_tokens
        tokens += [response.token for response in responses] + prompt(20, turn)
    stats = client.stats()
    assert (stats["gets"], stats["tokens_asked"], stats["tokens_reused"]) == (1, asked, reused)
    assert reused > 0.7 * asked
    (model,) = stats["models"]
    assert figures(stats) == figures(stats["today"]) == figures(model) == figures(model["today"])
    assert model["tokens_per_second"] > 0
    daemon.restart()
    assert figures(daemon.stats()) == figures(stats)
    reused += last(
        daemon.client().for_model(tiny.model("gemma3_text")).stream_generate(tiny.tokenizer(), tokens, 1)
    ).cached_tokens
    until(lambda: daemon.stats()["tokens_reused"] == reused)
    daemon.flush()
    daemon.kill()
    stats = daemon.start().stats()
    assert (stats["tokens_asked"], stats["tokens_reused"]) == (asked + len(tokens), reused)
    assert f"{reused / stats['tokens_asked']:.1%}" in daemon.cli("stats").stdout
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
        metrics = page.read().decode()
    assert f"kvstore_tokens_reused_total {reused}.0" in metrics
    assert f'kvstore_model_tokens_reused_today{{model="{model["id"]}"}} {reused}.0' in metrics
    assert "must not show" not in metrics


def test_time_saved_is_the_reuse_at_the_early_speed_less_the_restores(in_process, monkeypatch):
    client = in_process().client()
    report(client, "a", tokens_asked=3000, tokens_reused=2000, restore_seconds=1)
    assert client.stats()["seconds_saved"] == 0
    report(client, "a", late={"tokens": 100, "seconds": 2})
    assert client.stats()["seconds_saved"] == 2000 / 50 - 1
    report(client, "a", tokens_asked=1000, tokens_reused=1000, early={"tokens": 100, "seconds": 1})
    assert figures(client.stats()) == [4000, 3000, 39 + 10]
    monkeypatch.setattr(savings, "_local_day", lambda: datetime.date.today().toordinal() + 1)
    assert figures(client.stats()["today"]) == [0, 0, 0]
    report(client, "a", tokens_asked=600, tokens_reused=500)
    assert (figures(client.stats()["today"]), client.stats()["seconds_saved"]) == ([600, 500, 5], 54)
    for seconds in (float("nan"), float("inf"), -1):
        with pytest.raises(InvalidInput, match="from 0 to"):
            report(client, "a", early={"tokens": 1, "seconds": seconds})


def test_a_prompt_counts_once_and_also_while_the_daemon_is_away(in_process):
    site = in_process()
    client, tokens = site.client(), prompt(600)
    ring = client.for_id("ring")
    ring.put(tokens, windowed(tokens))
    length = ring.get(tokens).length  # This takes a second get, of the whole window.
    assert figures(client.stats())[:2] == [600, length] == [600, 599]
    store = client.for_model(tiny.model("llama"))
    store.prefill(tokens[:100])
    assert figures(client.stats())[:2] == [700, 599]
    site.stop()
    assert last(store.stream_generate(tiny.tokenizer(), tokens[:150], 1)).cached_tokens == 100
    site.start()
    assert figures(client.stats())[:2] == [850, 699]


def test_a_model_is_found_by_any_of_its_names(in_process, saved):
    site, folder = in_process(), saved("llama")
    client = site.client()
    model, tokenizer = load(str(folder))
    client.for_model(model).prefill(prompt(50))
    (guessed,) = client.stats()["models"]
    last(client.for_model(model).stream_generate(tokenizer, "Hello", 1))
    client.for_model(model, name="team/Tiny-Chat")
    client.for_model(model)
    site.stop()
    site.start()
    (found,) = client.stats()["models"]
    assert (guessed["name"][:6], found["name"]) == ("llama-", str(folder))
    for name in (guessed["name"], f"{folder}/", folder.name, "team/Tiny-Chat", "tiny-chat", found["id"][:5]):
        assert client.link.list(name).total == 2
    client.for_id("other/tiny-chat").put([1], plain([1]))
    assert client.link.list("team/Tiny-Chat").total == 2
    for name, message in (("tiny-chat", "several models"), (found["id"][:3], "no stored"), ("/", "no stored")):
        with pytest.raises(InvalidInput, match=message):
            client.link.list(name)


def test_a_model_that_nobody_names_gets_a_name_that_people_know():
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", lazy=True)
    assert names.guess_name(model) == "llama-135M"
    assert names.name_of_folder(names.folder_of(tokenizer)) == "HuggingFaceTB/SmolLM2-135M-Instruct"


def _as_an_earlier_release(patch):
    patch.setattr("mlx_lm.__version__", "0.30.0")
    patch.setattr("mlx_lm.models.llama.swiglu", lambda gate, x: gate * x)


def test_another_version_of_the_engine_is_shown_and_named_as_the_cause(daemon, monkeypatch):
    client, tokens = daemon.client(), prompt(50)
    with monkeypatch.context() as patch:
        _as_an_earlier_release(patch)
        client.for_model(tiny.model("llama"), name="chat").prefill(tokens)
    daemon.restart()
    store = client.for_model(tiny.model("llama"), name="chat")
    assert "since mlx-lm 0.30.0: mlx_lm.models.llama.swiglu" in store.get(tokens).reason
    assert "0.30.0" not in store.with_salt("another tenant").get(tokens).reason
    store.with_salt("a").prefill(tokens)
    listing = daemon.cli("ls").stdout
    assert ("mlx-lm 0.30.0" in listing, store.identity.engine in listing) == (True, True)
    assert "mlx-lm 0.30.0" in daemon.cli("ls", "chat").stderr
    client.for_model(tiny.model("llama", 1), name="chat").get(tokens)
    assert any("came from mlx-lm 0.30.0" in miss["text"] for miss in json.loads(daemon.cli("misses", "--json").stdout))


def test_another_version_is_named_as_the_cause_for_a_model_that_nobody_named(daemon, monkeypatch):
    client, tokens = daemon.client(), prompt(50)
    with monkeypatch.context() as patch:
        _as_an_earlier_release(patch)
        client.for_model(tiny.model("llama")).prefill(tokens)
        assert "by its name" not in client.for_model(tiny.model("llama", 1)).get(tokens).reason
    daemon.restart()
    assert "since mlx-lm 0.30.0" in client.for_model(tiny.model("llama")).get(tokens).reason
    assert "0.30.0" in daemon.cli("misses").stdout


@pytest.mark.parametrize(
    "request_",
    [
        {"everything": True},
        {"target": {"name": "a"}},
        {"tenant": {"salt": "x"}},
        {"everything": True, "ram_only": True},
    ],
)
def test_a_preview_says_what_the_eviction_then_does(in_process, request_):
    client = in_process().client()
    for name, salt, seed in (("a", "x", 0), ("a", "y", 1), ("b", "x", 2)):
        client.for_id(name, salt=salt).put(prompt(600, seed), windowed(prompt(600, seed)))
    client.flush()
    before = client.stats()["models"]
    preview = client.link.preview_evict(pb.EvictRequest(**request_))
    assert client.stats()["models"] == before
    assert preview.bytes > 0
    assert client.link.evict(pb.EvictRequest(**request_)) == preview


def test_a_preview_by_age_spares_what_is_pinned_or_in_use(in_process):
    site = in_process()
    client, shared = site.client(), prompt(512)
    store, prompts = client.for_id("a"), [shared + prompt(300, seed) for seed in (1, 2, 3)]
    for tokens in prompts:
        store.put(tokens, plain(tokens))
    store.pin(prompts[0])
    client.flush()
    site.core.clock.resume_after(site.core.clock.now() + 7200 * 10**9)
    store.get(prompts[1], allow_full=True)
    request = pb.EvictRequest(everything=True, idle_seconds=3600)
    assert client.link.preview_evict(request) == client.link.evict(request)
    assert [store.lookup(tokens).longest for tokens in prompts] == [812, 812, 512]


def test_evicting_a_salt_takes_that_tenant_alone(daemon):
    client, tokens = daemon.client(), prompt(50)
    named = client.for_model(tiny.model("llama"), name="chat")
    stores = [each.with_salt(salt) for each in (named, client.for_id("raw")) for salt in ("a", "b", None)]
    for store in stores:
        store.put(tokens, tiny.run(tiny.model("llama"), tokens))

    def kept():
        return [bool(store.lookup(tokens).longest) for store in stores]

    daemon.restart()
    assert "Would evict" in daemon.cli("evict", "--salt", "a", "--dry-run").stdout
    assert all(kept())
    assert daemon.cli("evict", "--salt", "a").returncode == daemon.cli("evict", "raw", "--salt", "b").returncode == 0
    assert kept() == [False, True, True, False, False, True]
    assert "Nothing of raw is stored" in daemon.cli("evict", "raw", "--salt", "c").stdout
    assert daemon.cli("evict", "--salt", "").returncode == 2
    daemon.stop()
    (daemon.dir / "register.kvs").unlink()  # As in a store of the first release.
    refused = daemon.start().cli("evict", "--salt", "b")
    assert (refused.returncode, "salts of chat cannot be told apart" in refused.stderr) == (1, True)
    assert "Nothing" not in refused.stdout


def test_an_export_saves_nobody_any_time(in_process, tmp_path):
    client, tokens = in_process().client(), prompt(300)
    client.for_id("model").put(tokens, plain(tokens))
    assert client.for_id("model").export_file(tmp_path / "cache.safetensors", tokens)
    assert not client.for_id("model").export_file(tmp_path / "other.safetensors", prompt(300, 1))
    assert figures(client.stats()) == [0, 0, 0]
    assert (client.stats()["ram"]["tokens_served"], list(client.link.miss_groups().groups)) == (0, [])
