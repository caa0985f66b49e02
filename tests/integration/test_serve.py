"""`kvstore-cli serve` through the real openai client, beside the stock server."""

import base64
import io
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import PIL.Image
import psutil
import pytest
from mlx_lm.models import cache as lm

import tiny
from caches import assert_same, feed, hybrid, plain, prompt
from harness import python, until
from kvstore_client import InvalidInput, StorePromptCache, engines
from kvstore_client.api.backend.flags import parse_flags
from servers import anthropic_api, assert_same_answer, assistant, ring_of_two, user

SYSTEM = {"role": "system", "content": "You are a careful assistant, who answers in few words and cites the log. " * 2}
FOUR_BITS = ("--kv-bits", 4, "--kv-group-size", 32, "--quantized-kv-start", 64, "--prefill-step-size", 64)


@pytest.mark.parametrize(
    ("family", "flags", "extra"),
    [
        ("gemma3_text", (), {}),
        ("qwen3_next", (), {}),
        ("gemma3_text", (), {"seed": 1}),
        ("qwen3_next", FOUR_BITS, {"seed": 1}),
    ],
)
def test_an_agent_hits_on_every_turn_across_restarts(daemon, launch, saved, family, flags, extra):
    stock, ours = launch(saved(family), *flags, stock=True), launch(saved(family), *flags, address=daemon.address)
    options = extra | {"chat_template_kwargs": {"opener": True}}  # The template drops it from the history.
    messages, previous = [SYSTEM, user("What is in the log?")], 4
    for turn in range(4):
        if turn == 2:
            ours.stop()
            daemon.restart()
            ours = launch(saved(family), *flags, address=daemon.address)
        text, length, cached = ours.chat(messages, stream=turn % 2 == 0, **options)
        assert (text, cached) == (stock.chat(messages, **options)[0], previous - 4)
        assert len(text) == 8
        again = ours.chat(messages, stream=turn % 2 == 1, **options)
        assert (again[0], again[2] >= length - 4) == (text, True)
        messages += [assistant(text), {"role": "tool", "tool_call_id": "1", "content": f"Result number {turn}."}]
        previous = length
    assert "cannot be saved" not in ours.log


def test_a_trained_model_after_a_restart(daemon, launch):
    model, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "system", "content": "Be brief."}, user("Name a fruit.")],
    )
    ours, stock = launch(model, address=daemon.address), launch(model, stock=True)
    text, length, _ = ours.chat(messages, max_tokens=5)
    assert text == stock.chat(messages, max_tokens=5)[0]
    messages += [assistant(text), user("Another?")]
    ours.stop()
    daemon.restart()
    ours = launch(model, address=daemon.address)
    second, _, cached = ours.chat(messages, max_tokens=5, stream=True)
    assert (second, cached >= length) == (stock.chat(messages, max_tokens=5)[0], True)


@pytest.mark.parametrize(("family", "flags"), [("falcon_h1", ()), ("gemma3_text", ()), ("llama", FOUR_BITS)])
def test_two_servers_share_a_system_prompt_and_concurrent_chats_stay_correct(daemon, launch, saved, family, flags):
    first, second = (launch(saved(family), *flags, address=daemon.address) for _ in range(2))
    stock = launch(saved(family), *flags, stock=True)
    first.chat([SYSTEM, user("Hello")])
    until(lambda: daemon.stats()["puts"] >= (2 if flags else 3))

    def converse(target, number):
        messages, results = [SYSTEM, user(f"{number} is my number." + " Really." * 4 * number)], []
        for _ in range(2):
            results.append(target.chat(messages, max_tokens=10 + 3 * number))
            messages += [assistant(results[-1][0]), user("Go on.")]
        return results

    with ThreadPoolExecutor(4) as pool:
        chats = list(pool.map(converse, [second] * 4, range(4)))
    for number, (one, two) in enumerate(chats):
        assert [one[0], two[0]] == [text for text, _, _ in converse(stock, number)]
        assert one[2] >= len(SYSTEM["content"])
        assert two[2] >= one[1]


def test_quantized_requests_are_decoded_together(daemon, launch, saved):
    ours = launch(saved("llama"), *FOUR_BITS, address=daemon.address)
    ours.chat([user("Short, so it stays float.")])
    with ours.create([SYSTEM, user("Talk for ever.")], max_tokens=10**6, stream=True) as endless:
        next(endless)
        assert ours.chat([SYSTEM, user("And me?")])[2] >= len(SYSTEM["content"])


def test_a_running_chat_needs_no_restore_and_outlives_the_daemon(daemon, launch, saved):
    ours, stock = launch(saved("qwen3_next"), address=daemon.address), launch(saved("qwen3_next"), stock=True)
    messages, previous, asked, reused = [SYSTEM, user("Begin.")], 0, 0, 0
    for turn in range(5):
        if turn == 3:
            until(lambda: daemon.stats()["tokens_asked"] == asked)  # noqa: B023
            stats = daemon.stats()
            assert (stats["gets"], stats["tokens_reused"], stats["tokens_served_live"]) == (1, reused, reused)
            daemon.kill()
        text, length, cached = ours.chat(messages)
        assert (text, cached) == (stock.chat(messages)[0], previous)
        messages, previous = [*messages, assistant(text), user("More.")], length + 8
        asked, reused = asked + length, reused + cached
    assert ours.log.count("cannot reach kvstored") == 1


def test_salts_swaps_adapters_and_drafts_each_have_their_own_caches(daemon, launch, saved, tmp_path):
    tiny.save_adapter(tmp_path)
    ours, messages = launch(saved("llama"), address=daemon.address), [SYSTEM, user("Hello")]
    variants = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b", "seed": 1},
        {"model": str(saved("llama", 1))},
        {"model": str(saved("llama")), "adapters": str(tmp_path)},
        {"draft_model": str(saved("llama", 1))},
    ]
    cold = [ours.chat(messages, **variant) for variant in variants]
    assert [cached for _, _, cached in cold] == [0] * 6
    assert [text == cold[0][0] for text, _, _ in cold] == [True, True, True, False, False, True]
    assert [ours.chat(messages, **variant) for variant in variants] == [(text, n, n - 1) for text, n, _ in cold]
    with pytest.raises(openai.BadRequestError) as refusal:
        ours.chat(messages, cache_salt=7)
    assert "cache_salt: Input should be a valid string" in refusal.value.response.text
    completion = ours.api.completions.create(model="default_model", prompt="x", max_tokens=2)
    assert completion.usage.completion_tokens == 2


def picture(colour):
    png = io.BytesIO()
    PIL.Image.new("RGB", (84, 56), colour).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}])


def test_images_hit_only_where_they_are_the_same(daemon, launch, tmp_path):
    folder = tiny.save_vision_model(tmp_path / "model")
    command = (folder, "--trust-remote-code")
    ours, stock = launch(*command, address=daemon.address), launch(*command, stock=True)
    red, blue = [SYSTEM, picture("red")], [SYSTEM, picture("blue")]
    text, length, _ = ours.chat(red)
    ours.stop()
    ours = launch(*command, address=daemon.address)
    follow_up = [*red, assistant(text), user("Sure?")]
    # The other image goes first: once the chat has gone on, the state before its image is superseded.
    (other, _, shared), (second, _, reused) = ours.chat(blue), ours.chat(follow_up)
    assert [text, second, other] == [stock.chat(messages)[0] for messages in (red, follow_up, blue)]
    assert reused >= length - 4
    assert shared == len(f"[system]{SYSTEM['content']}[user]<|image_start|>")


def test_it_starts_a_daemon_and_another_after_a_crash_but_not_after_a_stop(home, launch, saved):
    ours = launch(saved("llama"), "--budget", "64M", "--disk-budget", "1G", env=home.env)
    ours.chat([user("Hello")])
    first = until(home.status)
    assert (first["ram"]["budget_bytes"], first["workers"][0]["pid"]) == (64 << 20, ours.process.pid)
    assert home.cli("flush").returncode == 0
    os.kill(first["pid"], signal.SIGKILL)
    second = until(home.status)
    assert (second["pid"] != first["pid"], second["ram"]["budget_bytes"]) == (True, 64 << 20)
    assert str(saved("llama")) in home.cli("ls").stdout.replace("\n", "")
    os.kill(second["pid"], signal.SIGTERM)
    until(lambda: not psutil.pid_exists(second["pid"]))
    time.sleep(5)  # Longer than the server pauses after a crash.
    assert ours.log.count("starting another") == 1
    assert ours.chat([user("Hello")])[2] > 0
    assert home.status() is None


def test_what_a_person_would_try(daemon, launch, saved):
    ours = launch(saved("llama"), "--alias", "mine", "--address", daemon.address, "--budget", "2G")
    replies = {ours.chat([user("Hello")], model=name)[0] for name in ("default_model", "gpt-4o", "mine")}
    assert (len(replies), "--budget had no effect" in ours.log) == (1, True)
    assert [model.id for model in ours.api.models.list()][:3] == ["default_model", "mine", str(saved("llama"))]
    assert anthropic_api(ours).messages.create(model="claude-x", max_tokens=1, messages=[user("Hello")]).content
    assert ours.api.responses.create(model="mine", input="Hello", max_output_tokens=16).output_text


_ASKS_THE_HUB = """
import httpx2
from mlx_lm.models.llama import Model, ModelArgs

httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(403))).get("http://hub.invalid/")
"""


def test_the_hubs_requests_stay_out_of_the_log(common_daemon, launch, tmp_path):
    folder = tiny.save("llama", tmp_path / "model", model_file="asks.py")
    (folder / "asks.py").write_text(_ASKS_THE_HUB)
    server = launch(folder, "--trust-remote-code", address=common_daemon.address)
    server.complete("Hello.", 1)
    assert "Serving at" in server.log and "hub.invalid" not in server.log


def test_the_help_is_true_of_our_server(daemon):
    text = " ".join(daemon.cli("serve", "--help").stdout.split())
    assert all(flag in text for flag in ("--engine", "--budget", "--alias", "--adapter-path", "--kv-bits"))
    assert "Disables batching" not in text


def test_without_the_extra_one_line_says_what_to_install():
    hide = "import importlib.metadata as m; found = m.version; m.version = lambda n: found(n.replace('-vlm', '-no'))"
    code = f"{hide}; from kvstore_client.cli.main import main; main(['serve', '--engine', 'mlx-vlm'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines()), "pip install '.[vlm]'" in done.stderr) == (1, 1, True)


def test_an_mlx_lm_that_is_too_old_is_named(monkeypatch):
    engines.check_mlx_lm_for_serving()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.31.3")
    with pytest.raises(InvalidInput, match=r"needs mlx-lm 0.32.1 or later, and this is 0.31.3"):
        engines.check_mlx_lm_for_serving()


def test_the_adapter_alone(common_daemon):
    client, tokens = common_daemon.client(), prompt(300)
    cache = StorePromptCache(client.for_id, max_size=2)
    assert {name for name in dir(lm.LRUPromptCache) if name[0].islower()} <= set(dir(cache))
    chunked = feed([lm.ChunkedKVCache(32)], tokens, [200, 100])
    for key, layers in (("plain", plain(tokens)), ("hybrid", hybrid(tokens)), ("chunked", chunked)):
        cache.insert_cache(key, tokens, layers, salt="a")
    client.flush()
    assert (len(cache), cache.stats_by_type()["assistant"]["n_bytes"]) == (2, cache.nbytes)
    assert cache.fetch_nearest_cache("hybrid", [*tokens, 1]) == (None, [*tokens, 1])
    assert cache.fetch_nearest_cache("chunked", tokens[:190], salt="a")[0] is None  # Its front is gone.
    restored, rest = cache.fetch_nearest_cache("plain", tokens, salt="a")
    assert rest == tokens[-1:]
    assert_same(restored, plain(tokens), 299)
    cache.trim_to(n_bytes=0)
    assert_same(cache.fetch_nearest_cache("hybrid", [*tokens, 1], salt="a")[0], hybrid(tokens))


RANK = """
import sys, mlx.core as mx, tiny
from caches import assert_same, prompt
from kvstore_client import Client
group, model, tokens = mx.distributed.init(strict=True), tiny.model("mamba"), prompt(1000)
store = Client(sys.argv[1]).for_model(model, group=group)
for length in (300, (900, 600)[group.rank()]):
    store.put(tokens[:length], tiny.run(model, tokens[:length]))
hit = store.get(tokens)
assert_same(hit.cache, tiny.run(model, tokens[:300]))
print(store.lookup(tokens).longest, hit.length)
"""


def test_ranks_agree_on_one_length(daemon, tmp_path):
    ranks = [python(RANK, daemon.address, env=env) for env in ring_of_two(tmp_path)]
    assert [rank.communicate(timeout=200)[0].split() for rank in ranks] == [["900", "300"], ["600", "300"]]


def test_a_sharded_server_stores_each_shard(daemon, launch, saved, tmp_path):
    messages, results = [SYSTEM, user("Hello")], []
    for _ in range(2):
        ranks = [launch(saved("llama"), address=daemon.address, env=env) for env in ring_of_two(tmp_path)]
        puts = daemon.stats()["puts"]
        results.append(ranks[0].chat(messages))
        until(lambda puts=puts: daemon.stats()["puts"] >= (puts + 2 if puts else 4))
        for rank in ranks:
            rank.process.kill()
    text, length, _ = results[0]
    assert results == [(text, length, 0), (text, length, length - 1)]
    assert len(daemon.stats()["models"]) == 2


def test_concurrent_prompts_on_a_window_model_store_no_padding(daemon, launch, tmp_path):
    folder = tiny.save("gemma3_text", tmp_path / "model", sliding_window=128)
    short, long = ("".join(chr(97 + token % 26) for token in prompt(n, n)) for n in (2200, 6500))
    ours, stock = launch(folder, address=daemon.address), launch(folder, "--prompt-cache-size", 0, stock=True)
    ours.complete("Load the model.")
    with ours.create([user("Keep the loop busy.")], max_tokens=10**6, stream=True) as busy:
        next(busy)
        with ThreadPoolExecutor(2) as pool:  # The loop takes both in at its next look.
            list(pool.map(ours.complete, (short, long)))
    ours.stop()
    ours = launch(folder, address=daemon.address)
    for text in (short[:1500], short[:2150], short):
        assert_same_answer(ours.complete(text), stock.complete(text))


def test_mlx_vlms_variable_names_the_folders_of_models(monkeypatch):
    monkeypatch.setenv("MLX_VLM_MODEL_PATHS", "/a:/b")
    assert parse_flags("mlx-vlm", [], []).model_dir == ["/a", "/b"]
    assert parse_flags("mlx-vlm", ["--model-dir", "/c"], []).model_dir == ["/c"]
