"""A worker holds one copy of a conversation, by MLX's own count, and sends the daemon only what is new."""

import gc
import shutil
import signal
import threading

import mlx.core as mx
import pytest
from mlx_lm.models import cache as lm
from mlx_lm.sample_utils import make_sampler

import filler
import tiny
from caches import assert_same, feed, hybrid, noise, plain, prompt
from harness import MIB, until
from kvstore.engine.sender import Interrupted, RecordSender
from kvstore.ram import memory
from kvstore_client import StorePromptCache
from kvstore_client.tensors import transfer

SHAPES = {
    "plain": ({}, {}),
    "window": ({"ring_layers": 24, "window": 256}, {}),
    "hybrid": ({"recurrent_layers": 24, "state_bytes": MIB // 2}, {}),
    "4-bit": ({}, {"kv_bits": 4, "quantized_kv_start": 0}),
}
OPENER = [1, 2, 3, 4]


def make_model(**shape):
    mx.random.seed(0)
    model = filler.Model(filler.ModelArgs(plain_layers=8, heads=4, **shape))
    mx.eval(model.parameters())
    return model


def answer(store, tokens, count=4, **options):
    responses = list(store.stream_generate(tiny.tokenizer(), tokens, count, prefill_step_size=512, **options))
    return [response.token for response in responses], responses[0].cached_tokens


class Peak:
    def __init__(self):
        gc.collect()
        self._before = mx.get_active_memory()
        mx.reset_peak_memory()

    @property
    def bytes(self):
        return mx.get_peak_memory() - self._before

    @property
    def held_bytes(self):
        return mx.get_active_memory() - self._before


@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize("opener", [[], OPENER])
def test_a_chat_and_its_restart_peak_at_half_again_its_kv(daemon, layout, opener):
    shape, settings = SHAPES[layout]
    model, history, previous = make_model(**shape), prompt(6000), 0
    for _ in range(2):
        with daemon.client() as client:
            store, peak = client.for_model(model, **settings), Peak()
            for turn in range(4):
                reply, cached = answer(store, history + opener)
                assert cached == previous
                history += [] if opener else reply
                previous, history = len(history), [*history, 127, *prompt(300, turn)]
            assert peak.bytes <= 1.5 * model.args.kv_bytes(previous, settings.get("kv_bits"))


@pytest.mark.parametrize("layout", ["plain", "hybrid"])
def test_a_later_turn_moves_only_new_rows(daemon, monkeypatch, layout):
    model, history = make_model(**SHAPES[layout][0]), prompt(6000)
    store, moved, copy = daemon.client().for_model(model), [], transfer.copy
    answer(store, history + OPENER)

    def counting(tracks, stretches, into_cache):
        moved.append(sum(stretch.data.size for stretch in stretches))
        copy(tracks, stretches, into_cache)

    monkeypatch.setattr(transfer, "copy", counting)
    peak = Peak()
    assert answer(store, [*history, 127, *prompt(100), *OPENER])[1] == 6000
    state_bytes = model.args.kv_bytes(0)
    assert 0 < sum(moved) < model.args.kv_bytes(3 * 256) + 2 * state_bytes  # One state in and two out.
    assert peak.bytes < model.args.kv_bytes(256) + state_bytes


def test_a_stalled_daemon_costs_no_second_copy_and_gets_it_all_later(daemon, monkeypatch):
    model, tokens = make_model(), prompt(12_000)
    client = daemon.client(timeout=0.5)
    store, peak = client.for_model(model), Peak()

    def stall(done, total):
        if done:
            daemon.process.send_signal(signal.SIGSTOP)

    reply, _ = answer(store, tokens, prompt_progress_callback=stall)
    daemon.process.send_signal(signal.SIGCONT)
    monkeypatch.setattr(client.connection, "_timeout", 30)
    assert peak.bytes <= 1.25 * model.args.kv_bytes(len(tokens))
    assert client.wait_ready() and client.flush()
    assert store.lookup(tokens + reply).longest == len(tokens + reply)


def test_a_restore_that_the_daemon_plans_again_holds_one_cache(in_process, monkeypatch):
    """It does so when a record of the plan has gone, as a short block does once a longer one is written."""
    store, tokens, steps, senders = in_process().store(), prompt(2000), RecordSender.steps, []

    def lose_a_record_once(sender):
        senders.append(sender)
        if len(senders) == 1:
            raise Interrupted(sender._todo[-1], is_late=False)
        yield from steps(sender)

    assert store.put(tokens, noise(2000))
    monkeypatch.setattr(RecordSender, "steps", lose_a_record_once)
    peak = Peak()
    assert (store.get(tokens).length, len(senders)) == (1999, 2)
    assert peak.bytes < 1.5 * 2000 * 4096


def test_a_prompt_is_saved_while_its_reply_still_runs(daemon):
    model, tokens = make_model(**SHAPES["hybrid"][0]), prompt(6000)
    store = daemon.client().for_model(model)
    responses = store.stream_generate(tiny.tokenizer(), tokens, -1)
    until(lambda: next(responses) and store.lookup(tokens).longest == len(tokens) - 4)
    responses.close()


def test_rows_that_the_daemon_lost_are_sent_again(daemon):
    model, tokens = tiny.model("qwen3_next"), prompt(700)
    store = daemon.client().for_model(model)
    reply, _ = answer(store, tokens)
    daemon.stop()
    shutil.rmtree(daemon.dir)
    daemon.start()
    longer = [*tokens, *reply, *prompt(50)]
    responses = store.stream_generate(tiny.tokenizer(), longer, -1)
    assert next(responses).cached_tokens == 704
    until(lambda: next(responses) and store.lookup(longer).longest == len(longer) - 4)
    responses.close()
    hit = store.get(longer)
    ours, cold = model(mx.array([hit.rest]), cache=hit.cache), model(mx.array([longer]))
    assert mx.allclose(ours[0, -1], cold[0, -1], atol=1e-4).item()


def test_idle_caches_are_bounded_and_go_under_pressure(daemon, monkeypatch):
    model = make_model()
    one = model.args.kv_bytes(1536)  # With its room to grow.
    monkeypatch.setattr(memory, "total_bytes", lambda: 8 * int(2.5 * one))
    store, peak = daemon.client().for_model(model), Peak()
    for seed in range(4):
        answer(store, prompt(1100, seed))
    assert 2 * one <= peak.held_bytes <= 2.5 * one
    monkeypatch.setattr(memory, "under_pressure", lambda: True)
    until(lambda: peak.held_bytes < MIB)
    assert answer(store, prompt(1100, 3))[1] == 1099


def test_a_new_conversation_copies_what_it_shares_and_leaves_the_other_live(daemon):
    model, first = tiny.model("llama"), prompt(600)
    store = daemon.client().for_model(model)
    reply, _ = answer(store, first)
    daemon.kill()
    assert answer(store, [*first[:200], 127, *prompt(300, 1)])[1] == 200
    assert answer(store, [*first, *reply, 5, 6])[1] == 604


def test_the_prompt_cache_hands_a_saved_conversation_over(daemon):
    client, tokens = daemon.client(), prompt(4000)
    cache = StorePromptCache(client.for_id)
    cache.insert_cache("model", tokens[:3990], hybrid(tokens[:3990]), cache_type="user")
    cache.insert_cache("model", tokens, hybrid(tokens))
    client.flush()
    assert len(cache) == 1
    held, edited, peak = cache.nbytes, [*tokens[:3990], 0, 0], Peak()
    restored, rest = cache.fetch_nearest_cache("model", edited)
    assert (rest, len(cache), peak.bytes < held / 10) == ([0, 0], 0, True)
    assert_same(restored, hybrid(tokens[:3990]))
    peak = Peak()
    mx.eval(restored[1].update_and_fetch(*[mx.ones((1, 2, 2, 64), mx.bfloat16)] * 2))
    assert peak.bytes < held / 10


class Tagged(lm.KVCache):
    tag = 3


def test_the_prompt_cache_keeps_live_what_it_cannot_save(daemon, caplog):
    cache, tokens = StorePromptCache(daemon.client().for_id), prompt(300)
    cache.insert_cache("model", tokens, feed([Tagged()], tokens))
    assert "no codec for test_one_copy.Tagged" in caplog.text
    for length in (300, 200, 300):
        restored, rest = cache.fetch_nearest_cache("model", [*tokens[:length], 0])
        assert rest == [0]
        assert_same(restored, feed([Tagged()], tokens[:length]))
        feed(restored, [*tokens[:length], 0], start=length)


def test_one_generation_does_not_wait_for_a_later_save(daemon, monkeypatch):
    client, go_on, save = daemon.client(), threading.Event(), transfer.save
    store, cache = client.for_model(tiny.model("llama")), StorePromptCache(client.for_id)
    monkeypatch.setattr(transfer, "save", lambda *args: (args[1].model.id != "slow" or go_on.wait(60)) and save(*args))
    responses = store.stream_generate(tiny.tokenizer(), prompt(30), 1)
    next(responses)
    cache.insert_cache("slow", prompt(30), plain(prompt(30)))
    assert list(responses) == []
    assert not client.link.saver.latest.done()
    go_on.set()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("held", [79, 81])
def test_the_prompt_cache_drops_a_cache_of_another_length(daemon, caplog, family, held):
    """mlx-lm's server gives it such caches after speculative decoding."""
    model, tokens = tiny.model(family), prompt(90)
    store = daemon.client().for_model(model)
    cache = StorePromptCache(lambda key: store)
    cache.insert_cache("model", tokens[:80], tiny.run(model, tokens[:held]))
    assert cache.fetch_nearest_cache("model", tokens) == (None, tokens)
    assert f"80 tokens were given, but a layer is at offset {held}" in caplog.text


def test_the_prompt_cache_drops_what_was_fetched_before_the_model_changed(daemon):
    model, (first, second) = tiny.build("llama"), (prompt(50, seed) for seed in range(2))
    store = daemon.client().for_model(model)
    cache = StorePromptCache(lambda key: store)
    cache.fetch_nearest_cache("model", first)
    stale = tiny.run(model, first)
    model.update(tiny.model("llama", 1).parameters())
    cache.fetch_nearest_cache("model", second)
    cache.insert_cache("model", second, tiny.run(model, second))
    cache.insert_cache("model", first, stale)
    assert [len(cache.fetch_nearest_cache("model", tokens)[1]) for tokens in (first, second)] == [50, 1]
    cache.insert_cache("model", first, tiny.run(model, first))
    assert len(cache.fetch_nearest_cache("model", first)[1]) == 1


class Unsized(lm.KVCache):
    nbytes = lm._BaseCache.nbytes  # It raises.


def test_a_cache_that_cannot_say_its_size_still_generates(daemon):
    model, tokens = tiny.build("llama"), prompt(50)
    model.make_cache = lambda: [Unsized(), Unsized()]
    store = daemon.client().for_model(model)
    assert [answer(store, tokens)[1] for _ in range(2)] == [0, 49]


def test_a_sampler_that_raises_leaves_the_random_state_usable(daemon):
    store = daemon.client().for_model(tiny.model("llama"))
    with pytest.raises(ValueError, match="threshold"):
        answer(store, prompt(9), sampler=make_sampler(1.0, xtc_probability=0.5, xtc_threshold=0.9))
    assert len(answer(store, prompt(9), sampler=make_sampler(1.0))[0]) == 4
