"""A prompt starts only once it fits into memory, and no request costs another its memory or its time."""

import gc
import itertools
import json
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import psutil
import pytest
from mlx_lm.models import cache as lm
from test_scheduler import refused

import filler
import tiny
from caches import feed, prompt
from harness import MIB, private_bytes, until
from kvstore.ram import memory
from kvstore_client import InvalidInput
from kvstore_client.caching.parking import WaitingFor
from kvstore_client.tensors import transfer
from paced import PacedServer
from running import Runtime
from servers import user

TOKEN_BYTES = 64 * 1024
SLACK = 256 * MIB


@pytest.fixture(scope="module")
def model():
    model = filler.Model(filler.ModelArgs())
    mx.eval(model.parameters())
    return model


@pytest.fixture
def machine(monkeypatch):
    """Gives this process's arrays, and a daemon's RAM tier, that much memory between them."""

    def limit(num_bytes, daemon_bytes=lambda: 0):
        gc.collect()
        mx.clear_cache()
        total = mx.get_active_memory() + SLACK + num_bytes
        monkeypatch.setattr(memory, "total_bytes", lambda: total)
        monkeypatch.setattr(
            memory, "available_bytes", lambda: total - mx.get_active_memory() - mx.get_cache_memory() - daemon_bytes()
        )

    return limit


def test_idle_caches_go_oldest_first_and_the_requests_own_stays(daemon, model, machine):
    runtime = Runtime(daemon.client(), model)
    machine(310 * MIB)
    first, *_ = (runtime.finish(runtime.add(prompt(1000, seed), 2)) for seed in range(3))  # 80 MiB each.
    longer = runtime.finish(runtime.add([*prompt(1000), *first.reply, *prompt(1500, 5)], 2))
    assert (longer.error, longer.reused) == (None, 1002)
    assert [each.ids[:9].tolist() for each in runtime.live.idle()] == [prompt(1000, seed)[:9] for seed in (0, 2)]


def test_the_daemon_shrinks_for_a_prompt(in_process, model, machine):
    site = in_process(budget=512 * MIB, disk_budget=1024 * MIB)
    runtime = Runtime(site.client(), model)
    site.client(live_bytes=0).for_model(model).prefill(prompt(4000, 1))  # So the daemon keeps it in RAM.
    assert site.flush()
    machine(330 * MIB, lambda: site.core.ram.usage().used_bytes)
    assert site.core.ram.usage().used_bytes > 240 * MIB
    job = runtime.add(prompt(2000, 2), 2)
    runtime.step_until(lambda: job.reused is not None or job.has_ended)
    assert (job.error, site.core.ram.usage().used_bytes < 200 * MIB) == (None, True)
    runtime.finish(job)
    assert runtime.store.lookup(prompt(4000, 1)).longest == 4000


def test_a_prompt_waits_for_a_running_request_while_small_ones_pass(daemon, model, machine):
    runtime = Runtime(daemon.client(), model)
    machine(250 * MIB)
    stream, large = runtime.add(prompt(2000), -1), runtime.add(prompt(2000, 1), 2)
    small = runtime.finish(runtime.add(prompt(20, 2), 30))
    runtime.step_until(lambda: len(stream.reply) > 40)
    assert (small.error, large.waiting_for) == (None, WaitingFor.MEMORY)
    runtime.step_until(lambda: large.shown == ("memory", 0))
    runtime.cancel(stream)
    assert (runtime.finish(large).error, len(large.reply)) == (None, 2)


def test_a_prompt_that_can_never_fit_is_refused_and_costs_nobody_anything(daemon, model, machine):
    runtime = Runtime(daemon.client(), model)
    machine(250 * MIB)
    runtime.finish(runtime.add(prompt(1000), 2))
    stream = runtime.add(prompt(20, 1), -1)
    error = runtime.finish(runtime.add(prompt(9000, 2))).error
    assert str(error).startswith("not enough memory: a prompt of 9,000 tokens needs 896")
    assert (len(runtime.live), stream.has_ended) == (1, False)


def test_a_prompt_is_refused_when_other_programs_have_the_memory(daemon, model, machine):
    store = daemon.client().for_model(model)
    machine(1000 * MIB, lambda: 900 * MIB)
    with pytest.raises(InvalidInput, match=r"not enough memory.*this machine has room for"):
        next(store.stream_generate(tiny.tokenizer(), prompt(3000)))
    assert next(store.stream_generate(tiny.tokenizer(), prompt(30))).prompt_tokens == 30


def test_a_prompt_that_other_programs_leave_no_room_for_does_not_wait_for_a_stream(daemon, model, machine):
    runtime = Runtime(daemon.client(), model)
    machine(1000 * MIB, lambda: 900 * MIB)
    stream = runtime.add(prompt(20), -1)
    assert "not enough memory" in str(runtime.finish(runtime.add(prompt(3000, 1))).error)
    assert not stream.has_ended


def test_forks_of_one_idle_chat_and_their_batch_stay_within_the_machine(daemon, model, machine):
    runtime, chat = Runtime(daemon.client(), model), prompt(2000)
    machine(400 * MIB)
    before = mx.get_active_memory()
    chat += runtime.finish(runtime.add(chat, 2)).reply
    mx.reset_peak_memory()
    forks = [runtime.add([*chat, 3 + n, *prompt(20, n)], 30) for n in range(5)]
    runtime.finish(*forks)
    assert [(job.error, job.reused) for job in forks] == [(None, 2002)] * 5
    assert mx.get_peak_memory() - before < 400 * MIB + SLACK / 2


def test_a_stored_prompt_is_not_charged_for_steps_that_it_will_not_take(daemon, machine):
    tokens, runtime = prompt(6000), Runtime(daemon.client(), tiny.model("llama"))
    runtime.store.put(tokens, feed([lm.KVCache(), lm.KVCache()], tokens, width=32))
    machine(50 * MIB)
    assert runtime.finish(runtime.add(tokens, 2)).reused == 5999
    assert "not enough memory" in str(runtime.finish(runtime.add(prompt(6000, 1), 2)).error)


def test_the_gpus_working_set_is_a_limit(daemon, model, monkeypatch):
    limit = {"max_recommended_working_set_size": mx.get_active_memory() + 400 * MIB}
    runtime = Runtime(daemon.client(), model)
    monkeypatch.setattr(mx, "device_info", lambda: limit)
    assert "the GPU has room for" in str(runtime.finish(runtime.add(prompt(3000))).error)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and sets another process's limit")
def test_the_server_gives_unused_room_back_and_outlives_a_prompt_past_its_limit(daemon, launch, tmp_path):
    filler.save(tmp_path / "model", tiny.characters())
    ours = launch(
        tmp_path / "model", "--trust-remote-code", "--prefill-step-size", 10, address=daemon.address, kind=PacedServer
    )
    ours.complete("Hello")
    ours.slow_down()
    before, body = private_bytes(ours.process.pid), json.dumps({"prompt": "b" * 8000, "stream": True}).encode()
    with socket.create_connection(("127.0.0.1", ours.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        until(lambda: "progress: 70/" in ours.log)
    until(lambda: private_bytes(ours.process.pid) < before + 4000 * TOKEN_BYTES)
    limit = psutil.Process(ours.process.pid).memory_info().data + 2048 * MIB
    resource.prlimit(ours.process.pid, resource.RLIMIT_DATA, (limit, limit))
    with refused(400, "not enough memory: a prompt of 200,000 tokens"):
        ours.complete("c" * 200_000)
    assert ours.complete("b" * 60).cached_tokens == 59


def test_a_model_that_is_not_there_disturbs_nothing(launch, saved, tmp_path):
    ours = launch(saved("llama"), address=f"unix:{tmp_path}/absent")
    first = ours.answer([user("A first question, which stays live.")])
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with ours.create([user("Talk.")], max_tokens=10**6, stream=True) as chunks:
        next(chunks)
        for wrong in ({"model": f"{tmp_path}/absent"}, {"model": str(tmp_path)}, {"adapters": "/absent"}):
            with refused(404, "cannot load"):
                ours.api.with_options(timeout=60).post("completions", cast_to=object, body={"prompt": "x"} | wrong)
    assert ours.answer([user("A first question, which stays live.")]).cached_tokens == first.prompt_tokens - 1


def test_streams_go_on_beside_a_request_that_is_too_large(daemon, launch, saved):
    ours = launch(saved("llama"), "--draft-model", saved("llama", 1), address=daemon.address)
    with refused(400, "num_draft_tokens"):
        ours.complete("Hello", 10**6, num_draft_tokens=200_000)
    with ours.create([user("Talk.")], max_tokens=10**6, stream=True) as chunks, ThreadPoolExecutor(1) as pool:
        next(chunks)
        started, asked = time.monotonic(), pool.submit(ours.complete, "ab" * 2_150_000)
        arrivals = [started]
        while not asked.done():
            next(chunks)
            arrivals.append(time.monotonic())
        with refused(400, "limit of 4194304"):
            asked.result()
    assert max(b - a for a, b in itertools.pairwise(arrivals)) < max(arrivals[-1] - started, 4) / 2


def test_a_prompt_waits_for_the_memory_that_a_restore_has_taken(daemon, model, machine, monkeypatch):
    runtime, restore = Runtime(daemon.client(), model), transfer.restore
    has_restored, may_return = threading.Event(), threading.Event()
    runtime.finish(runtime.add(prompt(2000), 2))
    runtime.live.trim_to(n_sequences=0)

    def slow_restore(*arguments):
        delivery = restore(*arguments)
        has_restored.set()
        may_return.wait(60)
        return delivery

    monkeypatch.setattr(transfer, "restore", slow_restore)
    machine(250 * MIB)
    restoring = runtime.add(prompt(2000), 2)
    runtime.step_until(has_restored.is_set)
    large, deadline = runtime.add(prompt(2000, 1), 2), time.monotonic() + 0.3
    runtime.step_until(lambda: time.monotonic() > deadline)
    may_return.set()
    runtime.finish(restoring, large)
    assert (restoring.error, large.error) == (None, None)
