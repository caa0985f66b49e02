"""Work ahead in the scheduler: how it gives way, what it keeps, and when it rests."""

import dataclasses
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

import tiny
from harness import EVERYTHING
from kvstore.ram import memory
from kvstore_client.api.backend.jobs import Job
from kvstore_client.caching.parking import WaitingFor
from kvstore_client.caching.planning import Prompt
from kvstore_client.models.mlx_lm import MlxLmModel
from kvstore_client.runtime import admission, ahead
from kvstore_client.runtime.memory import Supply
from kvstore_client.runtime.sequence import Ahead, Sequence, Stage
from kvstore_client.tensors import transfer
from kvstore_client.tokens import as_tokens
from running import Runtime, cold

TEXT = [33 + index * index % 90 for index in range(600)]
OTHER = [40 + index % 7 for index in range(60)]
PREDICTED = 500


class Idle(Runtime):
    """Has one job of work ahead, on TEXT."""

    def __init__(self, client, model, only_restores=False, **options):
        super().__init__(client, model, **options)
        self.job, self.seq, self._only_restores = Job(None), None, only_restores
        self.worker = ahead.IdleWorker(
            self.scheduler, lambda: (lambda: self._sequence) if self.job.is_pending else None
        )

    def _sequence(self):
        spec, ids = self.store.cache_spec(self.model), as_tokens(TEXT)
        spec = dataclasses.replace(spec, scope=spec.scope.for_work_ahead())
        limit = Ahead(PREDICTED, self._only_restores)
        self.seq = Sequence(MlxLmModel(self.model), spec, Prompt(ids, ids, PREDICTED), None, self.job, ahead=limit)
        return self.seq

    def idle_step(self, is_idle=True):
        self.worker.before_step(is_idle)
        self.scheduler.step()

    def idle_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.idle_step()
            time.sleep(0 if self.scheduler.can_compute else 0.001)

    def idle_until_past(self, length):
        self.idle_until(lambda: self.seq and self.seq.length > length)

    def request(self, tokens):
        self.worker.give_way()
        return self.add(tokens)


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.setattr(ahead, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(ahead, "_SECONDS_BETWEEN_CHECKS", 0)


@pytest.fixture
def client(common_daemon):
    common_daemon.evict(EVERYTHING)
    with common_daemon.client() as client:
        yield client


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_a_request_that_matches_takes_over_where_it_stands(client, family):
    runtime = Idle(client, tiny.build(family))
    runtime.idle_until_past(8)
    length = runtime.seq.length
    assert length < PREDICTED
    job = runtime.finish(runtime.request(TEXT))
    assert (job.reused, job.reply, len(runtime.live)) == (length, cold(runtime.model, TEXT, 6), 1)


def test_it_goes_on_after_a_request_that_does_not_match_which_waits_for_none_of_its_saves(client, monkeypatch):
    runtime, may_save, save = Idle(client, tiny.build("qwen3_next"), prefills=1), threading.Event(), transfer.save
    monkeypatch.setattr(transfer, "save", lambda *args: may_save.wait(60) and save(*args))
    runtime.idle_until_past(8)
    length = runtime.seq.length
    runtime.idle_step(is_idle=False)
    assert runtime.seq.length == length and not runtime.scheduler.can_compute
    job, waits = runtime.request(OTHER), set()
    runtime.step_until(lambda: waits.add(job.waiting_for) or job.has_ended)
    may_save.set()
    assert WaitingFor.SAVES not in waits and job.reply == cold(runtime.model, OTHER, 6)
    runtime.idle_until(lambda: not runtime.job.is_pending)
    assert runtime.job.computed == [range(length), range(length, PREDICTED)]


def test_it_goes_on_after_a_request_that_came_while_its_cache_was_being_opened(client, monkeypatch):
    runtime, may_restore = Idle(client, tiny.build("llama")), threading.Event()

    def restore(link, query, *args, real=transfer.restore):
        may_restore.wait(60 * query.is_ahead)
        return real(link, query, *args)

    monkeypatch.setattr(transfer, "restore", restore)
    runtime.idle_until(lambda: runtime.seq and runtime.seq.stage == Stage.OPENING)
    runtime.finish(runtime.request(OTHER))
    may_restore.set()
    runtime.idle_until(lambda: not runtime.job.is_pending)
    assert sum(map(len, runtime.job.computed)) == PREDICTED


def test_its_steps_follow_the_models_speed():
    work = Ahead(10**6)
    for tokens_per_second, expected in ((1000, 100), (100, 16), (50, 9), (2, 1)):
        for _ in range(3):
            work.note_step(work.step_tokens, work.step_tokens / tokens_per_second)
        assert work.step_tokens == pytest.approx(expected, abs=1)


def test_a_stop_keeps_what_was_computed(client):
    runtime = Idle(client, tiny.build("qwen3_next"))
    runtime.idle_until_past(8)
    runtime.worker.cancel()
    client.link.saver.drain()
    assert 8 < runtime.store.lookup(TEXT).longest == runtime.seq.length < PREDICTED


def test_a_request_waits_for_the_restore_that_it_needs_and_no_other_does(client, monkeypatch):
    first = Idle(client, tiny.build("qwen3_next"))
    first.idle_until(lambda: not first.job.is_pending)
    client.link.saver.drain()
    runtime, may_restore, restores = Idle(client, first.model, only_restores=True), threading.Event(), []

    def restore(link, query, *args, real=transfer.restore):
        restores.append(query.is_ahead)
        may_restore.wait(60 * query.is_ahead)
        return real(link, query, *args)

    monkeypatch.setattr(transfer, "restore", restore)
    runtime.idle_until(lambda: restores)
    matching, other = runtime.request(TEXT), runtime.request(OTHER)
    runtime.finish(other)
    assert matching.seq.stage == Stage.QUEUED
    may_restore.set()
    runtime.finish(matching)
    assert (matching.reused, matching.reply, restores) == (PREDICTED, cold(first.model, TEXT, 6), [True, False])


@pytest.mark.parametrize("strain", ["memory", "battery"])
def test_it_rests_while_the_machine_is_strained(client, monkeypatch, strain):
    runtime, battery, is_short = Idle(client, tiny.build("llama")), SimpleNamespace(percent=15, power_plugged=True), []
    monkeypatch.setattr(psutil, "sensors_battery", lambda: battery)
    monkeypatch.setattr(memory, "under_pressure", lambda: bool(is_short))
    runtime.idle_until_past(0)
    if strain == "memory":
        is_short.append(True)
    else:
        battery.power_plugged = False
    length = runtime.seq.length
    for _ in range(20):
        runtime.idle_step()
    assert (runtime.seq.length, runtime.worker.has_job) == (length, False)
    is_short.clear()
    battery.percent = 60
    runtime.idle_until(lambda: not runtime.job.is_pending)
    assert sum(map(len, runtime.job.computed)) == PREDICTED


@pytest.mark.parametrize("error", [FileNotFoundError, RuntimeError])
def test_a_battery_that_cannot_be_read_is_not_low(monkeypatch, error):
    monkeypatch.setattr(psutil, "sensors_battery", Mock(side_effect=error))
    monkeypatch.setattr(memory, "under_pressure", lambda: False)
    assert not ahead.machine_is_strained()


def test_a_job_that_fails_ends_work_ahead_and_no_request(client, caplog):
    runtime = Idle(client, tiny.build("llama"))
    runtime._sequence = lambda: 1 / 0
    runtime.idle_until(lambda: "work ahead has failed" in caplog.text)
    assert runtime.finish(runtime.request(OTHER)).reply == cold(runtime.model, OTHER, 6)


def test_no_live_cache_goes_to_make_room_for_it(client, monkeypatch):
    runtime = Idle(client, tiny.build("llama"))
    runtime.finish(runtime.add(OTHER))
    monkeypatch.setattr(admission, "LEAST_BYTES_TO_CHECK", 0)
    monkeypatch.setattr(admission.memory, "supplies", lambda: [Supply("this machine", 0, 2**40)])
    runtime.idle_until(lambda: not runtime.job.is_pending)
    assert (runtime.job.computed, len(runtime.live)) == ([], 1)


def test_nothing_is_computed_ahead_in_a_prompt_that_needs_whole_steps(client):
    runtime = Idle(client, tiny.build("llama", **tiny.DYNAMIC_ROPE), step_size=128)
    runtime.idle_until(lambda: not runtime.job.is_pending)
    assert runtime.seq.cold.is_past_threshold and runtime.seq.length == 0
