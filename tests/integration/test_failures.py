"""A device that fails late, as Metal does, and generators that their caller drops."""

import gc
import os
import shutil
import threading

import mlx.core as mx
import openai
import pytest
from mlx_lm.sample_utils import make_sampler

import tiny
from caches import prompt
from harness import python, until
from kvstore_client.runtime.sampling import Sampler
from running import Runtime, cold
from servers import user

OUT_OF_MEMORY = "[METAL] Command buffer execution failed: Insufficient Memory"


class LateFailure:
    """Stands in for Metal: one step's kernels do not run, and a later call raises the error.

    Its tests use `for_id`, since `for_model` would take it for a change to the model, and store nothing anyway.
    """

    def __init__(self, monkeypatch, model, raises_at_a_synchronize):
        self.spoils, self._is_pending = lambda inputs: False, False
        forward, synchronize = type(model.model).__call__, mx.synchronize

        def step(module, inputs, *rest, **options):
            self._raise()
            if self.spoils(inputs):
                self.spoils, self._is_pending = lambda inputs: False, True
                inputs = mx.zeros_like(inputs)
            return forward(module, inputs, *rest, **options)

        def wait(*stream):
            if raises_at_a_synchronize and threading.current_thread() is threading.main_thread():
                self._raise()
            synchronize(*stream)

        monkeypatch.setattr(type(model.model), "__call__", step)
        monkeypatch.setattr(mx, "synchronize", wait)

    def _raise(self):
        if self._is_pending:
            self._is_pending = False
            raise RuntimeError(OUT_OF_MEMORY)


def reply_to(store, model, tokens, **options):
    responses = list(store.stream_generate(tiny.tokenizer(), tokens, 6, model=model, **options))
    return [each.token for each in responses], responses[0].cached_tokens


@pytest.mark.parametrize(
    ("family", "raises_at_a_synchronize"), [("llama", False), ("llama", True), ("qwen3_next", True)]
)
def test_a_step_that_did_not_run_is_neither_stored_nor_kept(daemon, monkeypatch, family, raises_at_a_synchronize):
    model, tokens = tiny.model(family), prompt(488)
    device = LateFailure(monkeypatch, model, raises_at_a_synchronize)
    store, other = (daemon.client().for_id("model") for _ in range(2))
    device.spoils = lambda inputs: inputs.size > 100
    with pytest.raises(RuntimeError, match="Insufficient Memory"):
        reply_to(store, model, tokens)
    assert other.lookup(tokens).matched == 0
    assert reply_to(store, model, tokens) == (cold(model, tokens, 6), 0)


def test_a_reply_that_did_not_run_and_a_put_after_it_are_not_stored(daemon, monkeypatch):
    model, tokens = tiny.model("llama"), prompt(50)
    device = LateFailure(monkeypatch, model, True)
    store = daemon.client().for_id("model")
    device.spoils = lambda inputs: True
    with pytest.raises(RuntimeError, match="Insufficient Memory"):
        store.put(tokens, tiny.run(model, tokens))
    responses = store.stream_generate(tiny.tokenizer(), tokens, 2, model=model)
    next(responses)
    device.spoils = lambda inputs: True
    with pytest.raises(RuntimeError, match="Insufficient Memory"):
        next(responses)
    assert reply_to(store, model, tokens) == (cold(model, tokens, 6), 0)


@pytest.mark.parametrize("seed", [None, 3])
def test_other_requests_are_computed_again_after_a_failed_prefill(daemon, monkeypatch, seed):
    model, sample = tiny.model("qwen3_next"), make_sampler(0.0 if seed is None else 1.0)
    device = LateFailure(monkeypatch, model, True)
    runtime = Runtime(daemon.client(), model, model_id="model")
    stream = runtime.add(prompt(30), 2000, Sampler(sample, seed=seed))
    runtime.step_until(lambda: len(stream.reply) > 5)
    before, device.spoils = stream.seq.life, lambda inputs: inputs.size > 100
    failed = runtime.finish(runtime.add(prompt(200, 1)))
    stream.count = len(stream.reply) + 20
    runtime.finish(stream)
    assert (str(failed.error), stream.error, stream.seq.life is before) == (OUT_OF_MEMORY, None, False)
    mx.random.seed(seed or 0)
    assert stream.reply == cold(model, prompt(30), stream.count, sampler=sample)
    assert runtime.store.lookup(prompt(200, 1)).matched == 0


def test_replies_whose_tokens_may_be_wrong_fail_and_leave_nothing(daemon, monkeypatch):
    model = tiny.model("llama")
    device = LateFailure(monkeypatch, model, True)
    runtime = Runtime(daemon.client(), model, model_id="model")
    jobs = [runtime.add(prompt(30, seed), -1) for seed in range(2)]
    runtime.step_until(lambda: len(jobs[1].reply) > 5)
    device.spoils = lambda inputs: True
    runtime.finish(*jobs)
    assert ([str(job.error) for job in jobs], len(runtime.live)) == ([OUT_OF_MEMORY] * 2, 0)
    assert all(runtime.store.lookup(prompt(30, seed) + jobs[seed].reply).matched < 30 for seed in range(2))


def test_a_generation_fails_when_another_call_receives_its_error(daemon, monkeypatch):
    model, store = tiny.model("llama"), daemon.client().for_id("model")
    device = LateFailure(monkeypatch, model, True)
    first, second = (store.stream_generate(tiny.tokenizer(), prompt(30, n), -1, model=model) for n in range(2))
    next(first), next(second)
    device.spoils = lambda inputs: True
    next(first)
    for responses in (second, first):
        with pytest.raises(RuntimeError, match="Insufficient Memory"):
            next(responses)


_DROPS_GENERATORS = """
import gc, sys
import tiny
from caches import prompt
from kvstore_client import Client
from kvstore_client.tensors import transfer
client = Client(sys.argv[1])
store, save = client.for_model(tiny.model("llama")), transfer.save
gc.disable()

def drop(seed):
    cycle = [store.stream_generate(tiny.tokenizer(), prompt(600, seed), -1)]
    cycle.append(cycle)
    next(cycle[0])

drop(0)
transfer.save = lambda *arguments: (gc.collect(), save(*arguments))[1]
list(store.stream_generate(tiny.tokenizer(), prompt(50, 1), 3))
drop(2)
with client.link.saver._lock, client.connection._lock:
    gc.collect()
print(next(store.stream_generate(tiny.tokenizer(), prompt(50, 1), 3)).cached_tokens)
open_at_the_exit = store.stream_generate(tiny.tokenizer(), prompt(50, 3), -1)
next(open_at_the_exit)
"""


def test_the_collector_may_close_a_generator_on_any_thread_and_under_any_lock(daemon):
    with python(_DROPS_GENERATORS, daemon.address, fresh=True) as worker:
        try:
            assert (worker.wait(60), worker.stdout.read()) == (0, "49\n")
        finally:
            worker.kill()


def test_a_dropped_generator_gives_up_its_claim_and_its_memory(in_process):
    site = in_process()
    store = site.client().for_model(tiny.model("llama"))
    gc.collect()
    before, cycle = mx.get_active_memory(), [store.stream_generate(tiny.tokenizer(), prompt(600), -1)]
    cycle.append(cycle)
    next(cycle[0])
    assert site.core.claims._claims
    del cycle
    until(lambda: gc.collect() is not None and mx.get_active_memory() < before + 4096)
    until(lambda: not site.core.claims._claims)


@pytest.mark.parametrize("ending", ["signal", "failure"])
def test_a_request_that_waits_for_the_model_is_answered_if_the_server_ends(
    common_daemon, launch, tmp_path, saved, ending
):
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")  # The load waits here.
    server = launch(folder, address=common_daemon.address, env={"MLX_VLM_STREAM_KEEPALIVE_INTERVAL": "0.05"})
    with server.create([user("Hello.")], stream=True) as chunks, open(folder / "config.json", "w") as config:
        next(chunks)
        if ending == "signal":
            server.process.terminate()
        else:
            config.close()
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(chunks)
    assert server.process.wait(60) == (0 if ending == "signal" else 1)
    assert "Traceback" not in server.log
