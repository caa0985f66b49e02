"""The scheduler and a cache's life cycle, in one process with a real daemon."""

import gc
import io
import threading
import weakref

import mlx.core as mx
import pytest
from mlx_lm.sample_utils import make_sampler

import tiny
from caches import prompt
from harness import EVERYTHING
from kvstore_client.caching.parking import WaitingFor
from kvstore_client.runtime.sampling import Sampler
from kvstore_client.tensors import transfer
from running import Runtime, cold

FAMILIES = ["llama", "gemma3_text", "qwen3_next"]


@pytest.fixture
def client(common_daemon):
    common_daemon.evict(EVERYTHING)
    with common_daemon.client() as client:
        yield client


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_daemon", [True, False])
def test_requests_that_share_a_new_prefix_compute_it_once(client, family, has_daemon):
    client = client if has_daemon else type(client)(f"{client.connection.address}-absent")
    runtime, prompts = Runtime(client, tiny.model(family), 256), [prompt(1500) + [120 + n] * 40 for n in range(4)]
    jobs = [runtime.add(tokens) for tokens in prompts]
    runtime.finish(*jobs)
    assert [job.reused for job in jobs] == [0, 1500, 1500, 1500]
    assert all(0 < job.progress[0] < 1500 for job in jobs)
    assert [job.reply for job in jobs] == [cold(runtime.model, tokens, 6) for tokens in prompts]


def test_a_stream_gets_a_token_after_each_step_of_a_long_prefill(client):
    runtime = Runtime(client, tiny.model("llama"), 100)
    stream = runtime.add(prompt(5), -1)
    runtime.step_until(lambda: stream.reply)
    long = runtime.add(prompt(1000, 1))
    while len(long.progress) < 10:
        before = len(stream.reply), len(long.progress)
        runtime.scheduler.step()
        assert (len(stream.reply), len(long.progress) <= before[1] + 1) == (before[0] + 1, True)


def test_prompts_past_the_limit_wait_for_a_slot(client):
    runtime = Runtime(client, tiny.model("llama"), 50, prefills=1)
    first, second = (runtime.add(prompt(300, seed)) for seed in range(2))
    runtime.step_until(lambda: len(first.progress) == 5)
    assert (second.waiting_for, second.progress) == (WaitingFor.SLOT, [])
    assert runtime.finish(second, first).reply == cold(runtime.model, prompt(300, 1), 6)


@pytest.fixture
def slow_restores(monkeypatch):
    """Holds up the restores of long prompts until the event is set."""
    go_on, restore = threading.Event(), transfer.restore

    def slow(link, query, *rest):
        assert query.max_length < 200 or go_on.wait(60)
        return restore(link, query, *rest)

    monkeypatch.setattr(transfer, "restore", slow)
    yield go_on
    go_on.set()


def test_a_restore_parks_its_request_and_no_other(client, slow_restores):
    runtime, tokens = Runtime(client, tiny.model("llama")), prompt(300)
    runtime.store.put(tokens, tiny.run(runtime.model, tokens))
    parked, cancelled = runtime.add(tokens), runtime.add(prompt(300, 1))
    assert runtime.finish(runtime.add(prompt(20, 2), 40)).reply == cold(runtime.model, prompt(20, 2), 40)
    assert parked.waiting_for == cancelled.waiting_for == WaitingFor.RESTORE
    assert parked.shown == ("restore", 0)
    runtime.cancel(cancelled)
    slow_restores.set()
    assert (runtime.finish(parked).reused, parked.reply) == (299, cold(runtime.model, tokens, 6))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_source_that_joins_a_batch_during_a_restore_is_had_from_the_daemon(client, slow_restores, family):
    runtime, tokens = Runtime(client, tiny.model(family)), prompt(150)
    source = runtime.add(tokens, -1)
    runtime.step_until(lambda: source.reply)
    longer = [*tokens[:-4], 127, *prompt(100, 1)]
    parked = runtime.add(longer)
    runtime.step_until(lambda: parked.waiting_for == WaitingFor.RESTORE)
    other = runtime.add(prompt(10, 2), -1)
    runtime.step_until(lambda: len(other.reply) > 2)
    assert not source.seq.cache
    slow_restores.set()
    assert (runtime.finish(parked).reused, parked.reply) == (146, cold(runtime.model, longer, 6))


def test_a_checkpoint_at_the_prompts_end_has_that_lengths_state_beside_other_replies(client):
    runtime, tokens = Runtime(client, tiny.model("mamba")), prompt(60)
    other = runtime.add(prompt(10, 1), -1)
    runtime.step_until(lambda: other.reply)
    job = runtime.add(tokens, 30, named_checkpoints=[60])
    runtime.step_until(lambda: len(job.reply) == 5)
    assert not job.seq.cache  # It is in a batch.
    runtime.cancel(other)
    runtime.finish(job)
    for ours, theirs in zip(runtime.store.get(tokens, length=60).cache, tiny.run(runtime.model, tokens), strict=True):
        assert all(mx.allclose(a, b, atol=1e-5) for a, b in zip(ours.cache, theirs.cache, strict=True))


def test_a_model_that_goes_by_the_steps_end_is_not_batched(client):
    runtime = Runtime(client, tiny.build("llama", **tiny.DYNAMIC_ROPE), 64)
    prompts = [prompt(190), prompt(300, 1)]
    jobs = [runtime.add(tokens, 40) for tokens in prompts]
    runtime.finish(*jobs)
    assert [job.reply for job in jobs] == [cold(runtime.model, each, 40, prefill_step_size=64) for each in prompts]


def _graph_size(arrays):
    mx.export_to_dot(text := io.StringIO(), *arrays)
    return text.getvalue().count("->")


def test_a_long_batch_leaves_no_growing_graph(client):
    """SmolLM3 has layers without RoPE, which never read their offsets."""
    runtime = Runtime(client, tiny.build("smollm3"))
    jobs = [runtime.add(prompt(10, seed), -1) for seed in range(2)]
    runtime.step_until(lambda: len(jobs[1].reply) > 300)
    (batch,) = runtime.scheduler._decoder._batches
    assert _graph_size([layer.offset for layer in batch._cache]) < 100


def test_a_seeded_draw_waits_for_nothing_and_moves_no_other():
    logprobs, sample = mx.zeros((1, 1000)), make_sampler(1.0)
    mx.random.seed(5)
    expected = [sample(logprobs).item() for _ in range(4)]
    mx.random.seed(1)
    sampler, others = Sampler(sample, seed=5), mx.random.state[0].tolist()
    drawn = [sampler.draw(logprobs) for _ in range(4)]
    assert _graph_size([sampler._key]) > 0  # Had any draw read its key, that would have been computed.
    assert ([token.item() for token in drawn], mx.random.state[0].tolist()) == (expected, others)


def test_an_ended_generation_keeps_nothing_alive_until_a_collection(client):
    model = tiny.build("llama")
    store, reference = client.for_model(model), weakref.ref(model.model.norm)
    gc.collect()
    gc.disable()
    try:
        before = mx.get_active_memory()
        list(store.stream_generate(tiny.tokenizer(), prompt(600), 3))
        client.close()
        assert mx.get_active_memory() - before < 4096
        del model, store
        assert reference() is None
    finally:
        gc.enable()
