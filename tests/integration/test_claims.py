"""Workers that share a long prefix compute it once, and none waits for one that has stopped."""

import json
import queue
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import grpc
import mlx_lm
import pytest

import tiny
from caches import prompt
from harness import python, until
from kvstore.engine.claims import Claim
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.v1 import kvstore_pb2_grpc as rpc
from kvstore_client import InvalidInput
from kvstore_client.tokens import as_tokens
from servers import assert_same_answer

DOCUMENT = prompt(3000)

WORKER = """
import json, sys
import tiny
from caches import prompt
from kvstore_client import Client
store, positions = Client(sys.argv[1]).for_model(tiny.model(sys.argv[2])), []
tokens = [*prompt(3000), int(sys.argv[3]) + 3, *prompt(40, 1)]

def progress(done, total):
    if done and not any(positions):
        print(flush=True)
        sys.stdin.readline()
    positions.append(done)

options = {"prefill_step_size": 512, "prompt_progress_callback": progress}
replies = list(store.stream_generate(tiny.tokenizer(), tokens, 4, **options))
print(json.dumps([replies[0].cached_tokens, [reply.token for reply in replies], positions]), flush=True)
"""


def question(number):
    return [*DOCUMENT, number + 3, *prompt(40, 1)]


def cold(family, tokens):
    return [reply.token for reply in mlx_lm.stream_generate(tiny.model(family), tiny.tokenizer(), tokens, 4)]


@pytest.fixture
def workers():
    """Starts processes, and returns once each has halted after a first step: its own, or one that it waited for."""
    with ExitStack() as stack:

        def start(site, family, count):
            started = [stack.enter_context(python(WORKER, site.address, family, n)) for n in range(count)]
            for worker in started:
                stack.callback(worker.kill)
            assert [worker.stdout.readline() for worker in started] == ["\n"] * count
            return started

        yield start


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_four_processes_compute_one_document_once(daemon, workers, family):
    started = workers(daemon, family, 4)
    for worker in started:
        print(file=worker.stdin, flush=True)
    results = [json.loads(worker.stdout.readline()) for worker in started]
    assert sorted(cached for cached, _, _ in results) == [0, 3000, 3000, 3000]
    for number, (cached, reply, positions) in enumerate(results):
        assert reply == cold(family, question(number))
        assert positions == sorted(positions) and any(0 < done < 3000 for done in positions), cached


def test_two_servers_compute_one_document_once(in_process, launch, saved, monkeypatch):
    site, answer = in_process(), Claim.answer

    def once_both_have_claimed(claim, request):
        until(lambda: not request.computed or claim.computed or len(site.core.claims._claims) == 2)
        return answer(claim, request)

    monkeypatch.setattr(Claim, "answer", once_both_have_claimed)
    folder, text = saved("qwen3_next"), "".join(chr(97 + token % 26) for token in DOCUMENT)
    servers = [launch(folder, "--prefill-step-size", 256, address=site.address) for _ in range(2)]
    for server in servers:
        server.complete("warm")
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda server, end: server.complete(text + end * 30), servers, "AB"))
    assert sorted(answer.cached_tokens for answer in answers) == [0, 3000]
    stock = launch(folder, "--prompt-cache-size", 0, stock=True)
    for answer, end in zip(answers, "AB", strict=True):
        assert_same_answer(answer, stock.complete(text + end * 30))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, None])
def test_nobody_waits_for_a_holder_that_has_died_or_stopped(in_process, monkeypatch, workers, fate):
    site = in_process()
    (holder,) = workers(site, "llama", 1)
    monkeypatch.setattr("kvstore.engine.claims._GRACE_SECONDS", 0.5)
    store, positions = site.client().for_model(tiny.model("llama")), []

    def progress(done, total):
        if not positions and fate:
            holder.send_signal(fate)
        positions.append(done)

    replies = list(store.stream_generate(tiny.tokenizer(), question(1), 4, prompt_progress_callback=progress))
    assert (positions[0], [reply.token for reply in replies]) == (512, cold("llama", question(1)))


class Claimant:
    """A client that has only the .proto."""

    def __init__(self, channel, tokens, salt="", worker=b""):
        self._outbox = queue.SimpleQueue()
        self.call = rpc.KVStoreStub(channel).Claim(iter(self._outbox.get, None))
        self.first = self.ask(model=pb.Model(id="model", salt=salt), tokens=as_tokens(tokens).tobytes(), worker=worker)

    def ask(self, **fields):
        self._outbox.put(pb.ClaimRequest(**fields))
        return next(self.call)

    def end(self):
        self._outbox.put(None)
        list(self.call)


@pytest.fixture
def claim(in_process):
    with grpc.insecure_channel(in_process().address) as channel:
        yield lambda *args, **options: Claimant(channel, *args, **options)


def test_a_claim_through_the_proto(claim):
    holder = claim(question(0), worker=b"one")
    others = [
        claim(question(1), salt="tenant"),
        claim(question(1), worker=b"one"),
        claim([*DOCUMENT[:200], *prompt(900, 5)]),
    ]
    assert [each.first.wait for each in (holder, *others)] == [False] * 4
    others[1].end()
    waiter = claim(question(2))
    assert waiter.first.wait and list(holder.ask(computed=2048).stops) == [3000]
    assert waiter.ask().progress == 2048
    assert not holder.ask(computed=3000, saved=3000).stops
    assert not waiter.ask().wait
    with pytest.raises(grpc.RpcError, match="tokens_per_second"):
        waiter.ask(tokens_per_second=float("nan"))


def test_a_waiter_takes_over_from_a_holder_that_is_much_slower(claim, monkeypatch):
    monkeypatch.setattr("kvstore.engine.claims._GRACE_SECONDS", 0.2)
    holder, slow, fast = (claim(question(number)) for number in range(3))
    for computed in range(1, 2000):
        holder.ask(computed=computed)
        time.sleep(0.01)
        if not fast.ask(tokens_per_second=1e6).wait:
            break
    assert computed < 1999 and slow.ask(tokens_per_second=10).wait


def test_prefill_stores_what_is_missing_for_good(daemon):
    store, positions = daemon.client(live_bytes=0).for_model(tiny.model("qwen3_next")), []
    assert store.prefill(DOCUMENT[:1000]).length == 1000
    assert store.prefill(DOCUMENT, prompt_progress_callback=lambda done, total: positions.append(done)).length == 3000
    assert (positions[0], store.prefill(DOCUMENT).sent_bytes) == (1000, 0)
    daemon.restart()
    replies = list(store.stream_generate(tiny.tokenizer(), question(0), 4))
    assert (replies[0].cached_tokens, [reply.token for reply in replies]) == (3000, cold("qwen3_next", question(0)))
    with pytest.raises(InvalidInput, match="no tokens"):
        store.prefill([])
    with pytest.raises(InvalidInput, match="vocabulary"):
        store.prefill([128])


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_checkpoints_that_the_caller_names_last(daemon, family, is_stored):
    store, tokens, lengths = daemon.client().for_model(tiny.model(family)), prompt(1200), [1, 300, 777, 1200]
    if is_stored:
        list(store.stream_generate(tiny.tokenizer(), tokens, 4))
    replies = store.stream_generate(tiny.tokenizer(), tokens, 4, checkpoints=lengths[::-1])
    assert [reply.token for reply in replies] == cold(family, tokens)
    daemon.restart()
    other = daemon.client(live_bytes=0).for_model(tiny.model(family))
    for length in lengths:
        asked = [*tokens[:length], 1, *prompt(20, length)]
        replies = list(other.stream_generate(tiny.tokenizer(), asked, 4))
        assert (replies[0].cached_tokens, [reply.token for reply in replies]) == (length, cold(family, asked))


@pytest.mark.parametrize(
    ("given", "cause"),
    [([0], "outside"), ([51], "outside"), ([1.5], "whole"), (7, "list"), ([5] * 300 + [7], "at most")],
)
def test_checkpoints_that_cannot_be_are_refused(daemon, given, cause):
    store = daemon.client().for_model(tiny.model("llama"))
    with pytest.raises(InvalidInput, match=cause):
        next(store.stream_generate(tiny.tokenizer(), prompt(50), checkpoints=given))


def test_nobody_waits_for_a_checkpoint_that_the_holder_cannot_take(claim):
    holder = claim([*DOCUMENT, *prompt(2000, 9)])
    holder.ask(earliest_stop=4096, planned=[1000])
    second = claim(question(1))
    assert second.first.wait and list(holder.ask(earliest_stop=4096, planned=[1000]).stops) == [1000]
    holder.ask(computed=4096, saved=4096, earliest_stop=5000)
    answer = second.ask()
    assert (answer.wait, list(answer.stops)) == (False, [3000])  # For those that come after it.
    second.ask(earliest_stop=3041)
    assert claim(question(2)).first.wait


def test_nobody_waits_long_for_a_holder_that_has_ended_its_prefill(claim, monkeypatch):
    monkeypatch.setattr("kvstore.engine.claims._LAST_SAVES_SECONDS", 0)
    claim(question(0)).ask(computed=len(question(0)))
    assert not claim(question(1)).first.wait


def test_a_holder_that_cannot_save_lets_go_of_its_claim(in_process, monkeypatch):
    site, open_claims = in_process(), []
    store = site.client().for_model(tiny.model("llama"))
    monkeypatch.setattr("kvstore_client.caching.scope.Scope.describe", Mock(side_effect=InvalidInput("no codec")))

    def progress(done, total):
        until(lambda: not done or not site.core.claims._claims)
        open_claims.append(len(site.core.claims._claims))

    list(store.stream_generate(tiny.tokenizer(), DOCUMENT, 1, prefill_step_size=512, prompt_progress_callback=progress))
    assert open_claims[:3] == [1, 0, 0]
