"""stream_generate: the same tokens as mlx-lm, and reuse with no thought from the user."""

import copy
import threading

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models import cache as lm
from mlx_lm.sample_utils import make_logits_processors

import tiny
from caches import prompt
from kvstore_client import Image, InvalidInput
from kvstore_client.tensors import transfer

FOUR_BITS = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0}


@pytest.fixture
def client(common_daemon):
    with common_daemon.client() as client:
        yield client


def answer(store, tokens, count=6, tokenizer=None, **options):
    """The reply's tokens, and how many of the prompt's were restored."""
    responses = list(store.stream_generate(tokenizer or tiny.tokenizer(), tokens, count, **options))
    assert responses[-1].prompt_tokens == len(tokens)
    return [response.token for response in responses], responses[0].cached_tokens


def stock(model, tokens, count=6, **options):
    return [response.token for response in mlx_lm.stream_generate(model, tiny.tokenizer(), tokens, count, **options)]


FAMILIES = [(family, {}) for family in tiny.CONFIGS if family != "phi3"] + [
    ("phi3", {"max_kv_size": 256}),
    ("llama", FOUR_BITS | {"kv_bits": 8, "quantized_kv_start": 48}),
    ("qwen3_next", FOUR_BITS | {"quantized_kv_start": 48}),
]


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_a_chat_with_restarts_equals_one_that_kept_its_cache(daemon, family, settings):
    model, history = tiny.model(family), []
    live = lm.make_prompt_cache(model, settings.get("max_kv_size"))
    for turn in range(3):
        news = prompt(45, turn)
        with daemon.client() as client:
            reply, restored = answer(client.for_model(model, **settings), history + news, prefill_step_size=48)
        assert restored == len(history)
        assert reply == stock(model, news, prompt_cache=live, prefill_step_size=48, **settings)
        history += news + reply
        daemon.restart()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("opener", [[50, 51, 52, 53], [tiny.THINK, 10], [tiny.THINK, *range(10, 18)]])
def test_all_before_a_dropped_opener_is_reused(client, family, opener):
    model, history = tiny.model(family), prompt(90, len(opener))
    store, tokenizer = client.for_model(model), tiny.tokenizer(thinking=tiny.THINK in opener)
    answer(store, history + opener, 40, tokenizer)
    second = [*history, 127, *prompt(20, 1), *opener]
    assert answer(store, second, tokenizer=tokenizer) == (stock(model, second), len(history))


@pytest.mark.parametrize("family", ["falcon_h1", "gemma3_text"])
def test_the_third_conversation_reuses_the_whole_system_prompt(client, family):
    model, system = tiny.model(family), prompt(120, 7)
    store = client.for_model(model)
    chats = [[*system, 121 + chat, *prompt(80, chat)] for chat in range(3)]
    results = [answer(store, chat, prefill_step_size=50) for chat in chats]
    assert results[2] == (stock(model, chats[2]), 120)


class Cancel(Exception):
    pass


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_each_attempt_at_a_cancelled_prefill_starts_further_on(client, family):
    model, tokens = tiny.model(family), prompt(200, 11)
    store = client.for_model(model)

    def attempt():
        seen = []

        def cancel_soon(done, total):
            seen.append(done)
            if len(seen) == 3:
                raise Cancel

        with pytest.raises(Cancel):
            answer(store, tokens, prefill_step_size=16, prompt_progress_callback=cancel_soon)
        return seen[0]

    starts = [attempt() for _ in range(4)]
    assert starts == [0, 32, 64, 96]
    assert answer(store, tokens) == (stock(model, tokens), 128)


def test_a_prefill_that_dies_midway_resumes_from_an_interval(client, monkeypatch):
    model, tokens = tiny.model("mamba"), prompt(200, 12)
    store, layer, calls = client.for_id("mamba"), type(model.layers[1]), []  # `for_model` would notice the patch.
    forward = layer.__call__

    def fail_between_layers(*args, **kwargs):
        calls.append(1)
        if len(calls) == 2 * 10:
            raise KeyboardInterrupt
        return forward(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(layer, "__call__", fail_between_layers)
        answer(store, tokens, prefill_step_size=16, model=model)
    assert answer(store, tokens, model=model) == (stock(model, tokens), 128)


def test_it_saves_when_the_caller_stops_early(client):
    model, tokens = tiny.model("falcon_h1"), prompt(40, 13)
    store, reply = client.for_model(model), []
    for response in store.stream_generate(tiny.tokenizer(), tokens, 100):
        reply.append(response.token)
        if len(reply) == 3:
            break
    follow_up = [*tokens, *reply, 9]
    assert answer(store, follow_up) == (stock(model, follow_up), 43)


def test_saving_does_not_hold_up_tokens(client, monkeypatch):
    model, tokens, go_on, save = tiny.model("mamba"), prompt(40, 14), threading.Event(), transfer.save
    monkeypatch.setattr(transfer, "save", lambda *args: go_on.wait(60) and save(*args))
    store = client.for_model(model)
    responses = store.stream_generate(tiny.tokenizer(), tokens, 5)
    reply = [next(responses).token for _ in range(5)]
    assert store.lookup(tokens).matched < 36
    go_on.set()
    assert list(responses) == []
    assert store.lookup(tokens + reply).lengths == (range(36, 37), range(45, 46))
    assert answer(store, tokens, 5) == (reply, 36)  # The late save held the state of its own moment.


def test_outgrown_checkpoints_are_thinned_and_branch_points_stay(daemon):
    client, model, history = daemon.client(), tiny.model("mamba"), prompt(20)
    store, opener, sibling = client.for_model(model), [50, 51, 52, 53], None
    for turn in range(24):
        history += [127, *prompt(19, turn)]
        assert answer(store, history + opener, 2)[1] == (len(history) - 20 if turn else 0)
        if turn == 6:
            sibling = [*history, 126, *prompt(30, 99)]
            answer(store, sibling, 2)
    client.flush()
    kept = [length for lengths in store.lookup(history).lengths for length in lengths]
    assert kept[-3:] == [460, 480, 500]
    assert 160 in kept
    assert len(kept) <= 12
    assert client.stats()["ssd"]["records"] < 45  # The dropped replies went too.
    store.evict(history + opener)
    assert store.lookup(history).matched == store.lookup(history).longest == 160
    assert answer(store, sibling, 2)[1] == len(sibling) - 4


@pytest.mark.parametrize("settings", [{}, FOUR_BITS | {"kv_bits": 8, "quantized_kv_start": 45}])
@pytest.mark.parametrize("draft_seed", [0, 1])
def test_with_a_draft_model(client, settings, draft_seed):
    model, draft, tokens = tiny.model("llama"), tiny.model("llama", draft_seed), prompt(40, 15)
    store = client.for_model(model, draft_model=draft, **settings)
    responses = list(store.stream_generate(tiny.tokenizer(), tokens, 12, num_draft_tokens=3, prefill_step_size=45))
    reply = [response.token for response in responses]
    assert reply == stock(model, tokens, 12, **settings)
    assert draft_seed or any(response.from_draft for response in responses)
    follow_up = tokens + reply + prompt(9)
    second, restored = answer(store, follow_up, prefill_step_size=45)
    assert second == stock(model, follow_up, prefill_step_size=45, **settings)
    assert restored >= len(tokens) + 10
    assert client.for_model(model, salt="other").get(tokens).length == 0


def test_a_window_model_with_a_draft_or_kv_bits(client):
    model, tokens = tiny.model("gemma3_text"), prompt(80, 16)
    store = client.for_model(model)
    expected = stock(model, tokens)
    assert [answer(store, tokens, draft_model=tiny.model("llama")) for _ in range(2)] == [(expected, 0), (expected, 79)]
    reply, _ = answer(store, tokens, prefill_step_size=32, **FOUR_BITS)
    hit = store.with_settings(**FOUR_BITS).get([*tokens, *reply, 0])
    assert (hit.length, [type(layer) for layer in hit.cache]) == (86, [lm.RotatingKVCache, lm.QuantizedKVCache])


def test_logits_processors_see_the_restored_tokens(client):
    model, tokens = tiny.model("llama"), prompt(60, 17)
    store, options = client.for_model(model), {"logits_processors": make_logits_processors(None, 50.0, 60)}
    expected = stock(model, tokens, 20, **options)
    assert expected != stock(model, tokens, 20)
    assert [answer(store, tokens, 20, **options) for _ in range(2)] == [(expected, 0), (expected, 59)]


@pytest.mark.parametrize("described", [False, True])
def test_embeddings_are_never_confused_with_each_other(client, described):
    model, tokens = tiny.model("llama"), prompt(30, 18) + [5] * 20 + prompt(10, 19)
    store = client.for_model(model)
    for name, restored in ((1, 0), (2, 30), (1, 59)):
        embeddings = model.model.embed_tokens(mx.array(tokens))
        embeddings[30:50] = mx.random.normal((20, 64), key=mx.random.key(name))
        images = {"images": [Image(str(name), 30, 20)]} if described else {}
        expected = stock(model, tokens, input_embeddings=embeddings)
        assert answer(store, tokens, input_embeddings=embeddings, **images) == (expected, restored)


def test_text_an_empty_cache_and_mistakes(client):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    store, cache = client.for_id("by-id"), lm.make_prompt_cache(model)
    assert answer(store, "Hello there", model=model, prompt_cache=cache)[0] == stock(model, "Hello there")
    assert cache[0].offset == 17
    assert answer(store, [7], model=model)[0] == stock(model, [7])
    for arguments, options, message in (
        (("Hi",), {}, "model="),
        (("",), {"model": model}, "empty"),
        (("Hi", 0), {"model": model}, "max_tokens"),
        (("Hi",), {"model": model, "prompt_cache": copy.deepcopy(cache)}, "whole prompt"),
    ):
        with pytest.raises(InvalidInput, match=message):
            next(store.stream_generate(tokenizer, *arguments, **options))


def test_parting_from_its_own_reply_leaves_no_lasting_checkpoint(daemon):
    client, history = daemon.client(), prompt(20)
    store = client.for_model(tiny.model("mamba"))
    for turn in range(16):
        reply, _ = answer(store, history, 20)
        history += [*reply[:18], 127 - (reply[18] == 127), *prompt(21, turn)]
    client.flush()
    assert len(store.lookup(history).lengths) <= 11  # Of the 31 that were saved along it.


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
def test_the_reply_is_saved_when_a_draft_model_cannot_be_used(daemon, family):
    model, draft, tokens = tiny.model(family), tiny.model("llama"), prompt(60, 20)
    with daemon.client() as client:
        reply, _ = answer(client.for_model(model, draft_model=draft), tokens, 40)
    follow_up, store = [*tokens, *reply, 9], daemon.client().for_model(model, draft_model=draft)
    drafted, whole = store.get(follow_up).cache[-1], tiny.run(draft, follow_up[:-1])[-1]
    assert mx.allclose(drafted.keys[:, :, :100], whole.keys[:, :, :100], atol=1e-4).item()
    assert answer(store, follow_up) == (stock(model, follow_up), 100)
