"""Where rows depend on a prefill's steps, every answer is still the cold one."""

import mlx_lm
import pytest

import tiny
from caches import prompt
from kvstore_client import StorePromptCache
from servers import assert_same_answer

STEP = 64
FOUR_BITS = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 100}


def _reply(responses):
    return [each.token for each in responses], [each.logprobs[each.token].item() for each in responses]


def ask(store, model, tokens, count=6, step=STEP, **options):
    """Checks the reply against mlx-lm's own, and returns it with the number of tokens that were reused."""
    responses = list(store.stream_generate(tiny.tokenizer(), tokens, count, prefill_step_size=step, **options))
    settings = {name: getattr(store.settings, name) for name in (*FOUR_BITS, "max_kv_size")}
    settings = {name: value for name, value in settings.items() if value is not None}
    cold = list(mlx_lm.stream_generate(model, tiny.tokenizer(), tokens, count, prefill_step_size=step, **settings))
    (reply, logprobs), (cold_reply, cold_logprobs) = _reply(responses), _reply(cold)
    assert (reply, logprobs) == (cold_reply, pytest.approx(cold_logprobs, abs=2e-4))
    return reply, responses[0].cached_tokens


@pytest.fixture(params=["live", "restored"])
def client(request, daemon):
    return daemon.client(live_bytes=0 if request.param == "restored" else None)


@pytest.mark.parametrize("has_draft", [False, True])
def test_a_rope_that_goes_by_the_steps_end(client, has_draft):
    model, text = tiny.build("llama", **tiny.DYNAMIC_ROPE), prompt(500)
    store = client.for_model(model)
    if has_draft:  # Rounds of drafts up to the threshold leave the rows as they are.
        store = client.for_model(model, draft_model=model)
        reply, _ = ask(store, model, text[:190], 10, num_draft_tokens=7)
        list(store.stream_generate(tiny.tokenizer(), text[:190], 30, prefill_step_size=STEP, num_draft_tokens=7))
        assert ask(store, model, [*text[:190], *reply[:9]], 1)[1] == 198
        return
    lengths = [50, 300, 195, 201, 202, 330, 300, 257, 500, 120]
    reused = [ask(store, model, text[:length], 12)[1] for length in lengths]
    assert reused == [0, 0, 50, 195, 192, 256, 256, 256, 320, 119]
    assert ask(store, model, text, step=96)[1] == 0


def test_such_a_model_shares_no_long_cache_whose_steps_the_caller_took(daemon):
    model, text = tiny.build("llama", **tiny.DYNAMIC_ROPE), prompt(300)
    store = daemon.client().for_model(model)
    caches = StorePromptCache(lambda _: store)
    assert "depend on the prefill's steps" in store.put(text, tiny.run(model, text)).problem
    caches.insert_cache("model", text, tiny.run(model, text))
    assert ask(store, model, text[:150])[1] == 0
    assert (store.get(text[:150]).length, store.get(text).length) == (149, 0)
    assert caches.fetch_nearest_cache("model", text) == (None, text)
    saved = store.prefill(text, prefill_step_size=STEP)
    assert (saved.length, "whole steps of 64" in saved.problem) == (256, True)
    assert ask(store, model, text)[1] == 256
    other = prompt(300, 1)
    ask(store, model, other)
    assert store.evict(other).records and ask(store, model, other)[1] == 0


def test_a_ring_that_keeps_its_first_rows(client):
    model, history, reused = tiny.model("phi3"), [], []
    store = client.for_model(model, max_kv_size=64)
    for turn, length in enumerate([20, 20, 50, 50, 90]):
        history += prompt(length, turn)
        reply, cached = ask(store, model, history)
        history, reused = history + reply, [*reused, cached]
    assert reused == [0, 26, 0, 64, 128]


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_chat_that_grows_past_the_start_of_quantizing(client, family):
    """A long prompt is quantized at 128. The first reply is at 100, and the second prompt at 115."""
    model, history, reused = tiny.model(family), [], []
    store = client.for_model(model, **FOUR_BITS)
    for turn, length in enumerate([90, 10, 30, 20]):
        history += prompt(length, turn)
        reply, cached = ask(store, model, history, 16)
        history, reused = history + reply, [*reused, cached]
    assert reused == [0, 100, 115, 178]
    assert ask(store, model, history[:90], 16)[1] == (89 if family == "llama" else 86)


def test_rows_that_other_steps_quantized_are_not_used(client):
    model, text = tiny.model("llama"), prompt(300)
    store = client.for_model(model, **FOUR_BITS)
    assert [ask(store, model, text, step=step)[1] for step in (64, 200, 64)] == [0, 0, 299]
    assert store.prefill(text[:180], prefill_step_size=400)
    assert ask(store, model, text, step=50)[1] == 100


def test_nor_are_those_of_steps_that_end_just_at_the_start_but_a_callers_put_is(client):
    model, text, other = tiny.model("llama"), prompt(300), prompt(300, 1)
    store = client.for_model(model, **FOUR_BITS)
    assert [ask(store, model, text, step=step)[1] for step in (50, 256)] == [0, 0]
    assert store.put(other, [layer.to_quantized(32, 4) for layer in tiny.run(model, other)])
    assert next(store.stream_generate(tiny.tokenizer(), other)).cached_tokens == 299


def test_siblings_that_part_before_the_start_of_quantizing_share_float_rows(client):
    model, system = tiny.model("llama"), prompt(80)
    store = client.for_model(model, **FOUR_BITS)
    assert [ask(store, model, [*system, 120 + n, *prompt(200, n)])[1] for n in range(3)] == [0, 0, 80]


def test_a_drafts_round_across_the_start_of_quantizing(client):
    model, tokens = tiny.model("llama"), prompt(95)
    store = client.for_model(model, draft_model=model, **FOUR_BITS)
    responses = store.stream_generate(tiny.tokenizer(), tokens, 40, num_draft_tokens=8, prefill_step_size=50)
    next(responses)
    responses.close()
    assert ask(store, model, tokens, 12, step=50, num_draft_tokens=8)[1] == 91


def test_a_prompt_sent_again_while_its_reply_runs_past_the_start(daemon, launch, saved):
    flags = (saved("llama"), "--kv-bits", 4, "--kv-group-size", 32, "--quantized-kv-start", 300)
    ours, messages = launch(*flags, address=daemon.address), [{"role": "user", "content": "Some words. " * 8}]
    cold = launch(*flags, "--prompt-cache-size", 0, stock=True).answer(messages, 20)
    with ours.create(messages, max_tokens=10**6, stream=True, seed=0) as chunks:
        for _ in range(300):
            next(chunks)
        assert_same_answer(ours.answer(messages, 20), cold)
    ours.stop()
    daemon.restart()
    again = launch(*flags, address=daemon.address).answer(messages, 20)
    assert_same_answer(again, cold)
    assert again.cached_tokens == again.prompt_tokens - 1
