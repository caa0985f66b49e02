"""What `status` says of a real server's requests, while its model is held in the middle of a step."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import gated
import tiny
from caches import prompt
from harness import until
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import InvalidInput
from kvstore_client.insight.requests import workers_in
from kvstore_client.tokens import as_tokens
from kvstored import status
from running import Runtime
from servers import user

KNOWN = "".join(f"secret {number:03} " for number in range(20))
LONG = KNOWN + "x" * 150 + "!" + "y" * 200 + "#" + "z" * 600


def requests_of(client, pid):
    return [row for worker in workers_in(client.link.status()) if worker["pid"] == pid for row in worker["requests"]]


def test_a_waiting_user_sees_why(daemon, launch, saved, tmp_path):
    model, client = gated.Model(tmp_path / "model", "load", "!", "#", "~"), daemon.client()
    flags = ("--trust-remote-code", "--prefill-step-size", 100, "--prompt-concurrency", 1)
    server = launch(model.folder, *flags, address=daemon.address)

    def await_states(*states):
        def rows():
            found = rows_now()
            return [found] if tuple(row["state"] for row in found) == states else None

        return until(rows, 120)[0]

    def await_step(mark):
        """Returns the requests, from a report that was made after the model reached the mark."""
        model.await_arrival(mark)
        step = [len(KNOWN) + start for start in range(0, 1000, 100) if len(KNOWN) + start <= LONG.index(mark)][-1]
        until(lambda: [(row["done_tokens"], row["step_tokens"]) for row in rows_now()][:1] == [(step, 100)])

    def rows_now():
        return requests_of(client, server.process.pid)

    pool = ThreadPoolExecutor()
    first = pool.submit(server.complete, KNOWN, 1)
    assert await_states("loading")[0]["model"] == str(model.folder)
    model.open("load")
    first.result()
    await_states()

    long = pool.submit(server.complete, LONG, 1)
    await_step("!")
    later = pool.submit(server.complete, "Another secret.", 1)
    running, _ = await_states("prefill", "queued")
    assert (running["prompt_tokens"], running["reused_tokens"]) == (len(LONG), len(KNOWN))
    text, facts = (
        daemon.cli("status", env=os.environ | {"COLUMNS": "200"}).stdout,
        daemon.cli("status", "--json").stdout,
    )
    assert "Prefilling: 320 of 1,172 tokens done, 220 reused, computing the next 100" in text
    assert "Waiting for the model to end a step" in text
    (worker,) = json.loads(facts)["workers"]
    assert [row["state"] for row in worker["requests"]] == ["prefill", "queued"]
    assert worker["requests"][0]["seconds"] > running["seconds"]
    assert "secret" not in text + facts

    model.open("!")
    await_step("#")
    await_states("prefill", "slot")
    model.open("#")
    assert (long.result().cached_tokens, later.result().cached_tokens) == (len(KNOWN), 0)

    server.chat([user("Hello.")], max_tokens=40)
    model.await_arrival("~")
    until(lambda: [(row["is_ahead"], row["text"]) for row in rows_now()] == [(True, "Work ahead: prefilling")])
    model.open("~")

    with server.create([user("Go on.")], max_tokens=10**6, stream=True):
        seen = until(lambda: sum(row["reply_tokens"] for row in rows_now() if row["state"] == "decode"))
        until(lambda: sum(row["reply_tokens"] for row in rows_now()) > seen)
        pool.submit(server.complete, "Hello.", model=str(saved("llama")))
        assert await_states("decode", "swap")[1]["model"] == str(saved("llama"))
        server.process.kill()
        await_states()


def test_a_request_shows_how_far_its_leader_or_another_worker_has_got(in_process):
    client = in_process().client()
    runtime = Runtime(client, tiny.model("llama"), 100)
    leader, follower = (runtime.add(prompt(400) + [number] * 10) for number in (5, 6))
    runtime.step_until(lambda: len(leader.progress) == 2)
    assert (leader.shown, follower.shown) == (("prefill", 200), ("leader", 200))
    runtime.cancel(leader, follower)

    tokens = prompt(2000, 1)
    first = pb.ClaimRequest(model=runtime.store.scope.model, tokens=as_tokens(tokens).tobytes(), worker=b"another")
    client.link.prefill_speeds[first.model.id] = 1  # So slow that it never stops waiting.
    with client.link.claim() as claim:
        for request in (first, pb.ClaimRequest(computed=300)):
            claim.send([request])
            claim.receive()
        waiter = runtime.add(tokens)
        runtime.step_until(lambda: waiter.shown == ("claim", 300))
        runtime.cancel(waiter)


def test_a_report_is_bounded_and_lapses(in_process, monkeypatch):
    client = in_process().client()

    def report(*requests):
        worker, running = pb.Worker(pid=7, host="elsewhere"), pb.RunningRequests(requests=requests, left_out=1)
        client.connection.call(lambda stub: stub.Report, pb.ReportRequest(worker=worker, running=running))

    monkeypatch.setattr(status, "_REQUESTS_HOLD_SECONDS", 1000)
    report(*[pb.RunningRequest(model="m" * 1000)] * 100)
    (worker,) = workers_in(client.link.status())
    assert (len(worker["requests"]), worker["requests_left_out"], len(worker["requests"][0]["model"])) == (64, 37, 256)
    for wrong in (pb.RunningRequest(state=99), pb.RunningRequest(seconds=float("nan"))):
        with pytest.raises(InvalidInput, match="a running request needs"):
            report(wrong)
    monkeypatch.setattr(status, "_REQUESTS_HOLD_SECONDS", 0.05)
    until(lambda: not requests_of(client, 7))
