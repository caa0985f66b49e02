"""The windows and state of automatic saves reach the SSD only when they are needed there."""

import threading

import mlx.core as mx
import pytest

import tiny
from caches import noise, prompt
from harness import MIB, until
from kvstore.format.priority import Priority
from kvstore.v1 import kvstore_pb2 as pb
from traces import Filler

ROW_BYTES, STATE_BYTES = 64, MIB
LAYOUTS = {"hybrid": (ROW_BYTES, 0, 0, STATE_BYTES), "window": (ROW_BYTES, 256, STATE_BYTES // 256, 0)}
OPENER = [1, 2, 3, 4]


@pytest.fixture(params=LAYOUTS)
def model(request):
    return Filler(LAYOUTS[request.param])


def turn(store, history):
    """How much was restored. The next turn drops the opener and the reply."""
    first, *_ = store.stream_generate(tiny.tokenizer(), [*history, *OPENER], 4)
    return first.cached_tokens


def chat(store, length, step=1000, seed=0):
    history = prompt(length, seed)
    assert [turn(store, history[:end]) for end in range(step, length + 1, step)] == list(range(0, length, step))
    return history


def open_store(site, model, **options):
    return site.client(live_bytes=0).for_model(model, **options)


def states_written(site, num_tokens):
    until(lambda: not site.stats()["unwritten_bytes"])
    return round((site.stats()["bytes_written"] - num_tokens * ROW_BYTES) / STATE_BYTES)


def test_only_the_latest_state_is_written_and_only_at_the_flush(daemon, model):
    store = open_store(daemon, model)
    history = chat(store, 12_000)
    assert states_written(daemon, 12_000) == 0
    assert daemon.flush()
    assert states_written(daemon, 12_000) == (2 if model.state_bytes else 1)  # The turn's, and the reply's.
    daemon.kill()
    daemon.start()
    assert turn(store, [*history, 9]) == 12_000


def test_a_stop_writes_every_conversations_latest_state(daemon, model):
    store, system = open_store(daemon, model), prompt(600, 9)
    histories = [[*system, *prompt(length, length)] for length in (30, 40, 900)]
    for history in histories:
        turn(store, history)
    daemon.restart()
    assert [store.lookup(history).longest for history in histories] == list(map(len, histories))


def test_a_crash_costs_a_running_conversation_at_most_16000_tokens(daemon, model):
    store = open_store(daemon, model)
    history = chat(store, 45_000, step=3000)
    assert states_written(daemon, 45_000) == 2
    daemon.kill()
    daemon.start()
    assert 45_000 - 16_000 <= turn(store, history) < 45_000


def test_a_conversation_that_falls_idle_is_written(in_process, monkeypatch, model):
    site = in_process()
    store = open_store(site, model)
    history = chat(store, 3000)
    monkeypatch.setattr("kvstore.engine.deferred_state.IDLE_SECONDS", 0.5)
    until(lambda: states_written(site, 3000) == (2 if model.state_bytes else 1))
    site.core.ram.drop([entry.record.key for entry in site.core.ram.entries()])
    assert store.get([*history, 9]).length == 3000


def answer(store, history, token, keeps_reply):
    """The history that the next turn begins with, once the daemon has looked at this one."""
    asked = [*history, *OPENER]
    steps = store.stream_generate(tiny.tokenizer(), asked, 8, sampler=lambda _: mx.array([token]))
    replied = [*asked, *(step.token for step in steps)]
    until(lambda: store.lookup(replied).longest >= len(replied) - 1)
    return replied if keeps_reply else history


def settle(site):
    until(lambda: not (site.core.ram.usage().queued_records or site.core.pruner.backlog))
    site.core.disk_thread.call(lambda: None)


@pytest.mark.parametrize("old_line", ["goes on", "goes on without its old state", "idles"])
@pytest.mark.parametrize("is_same_reply", [False, True])
@pytest.mark.parametrize("keeps_reply", [False, True])
@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1"])
def test_a_regenerated_turn_outlasts_the_line_that_it_left(
    in_process, monkeypatch, family, keeps_reply, is_same_reply, old_line
):
    site, history, prompts = in_process(), [], []
    store = open_store(site, tiny.model(family))
    for seed in range(5):
        prompts.append([*history, *prompt(150, seed)])
        history = answer(store, prompts[-1], 65, keeps_reply)
        settle(site)
    regenerated = answer(store, prompts[1], 65 if is_same_reply else 66, keeps_reply)
    settle(site)
    before = store.lookup([*regenerated, 9]).longest
    assert before >= len(regenerated) - 1
    if old_line == "idles":
        monkeypatch.setattr("kvstore.engine.deferred_state.IDLE_SECONDS", 0)
        until(lambda: not site.core.deferred_state._kept)
    else:
        for seed in range(5, 8):
            history = answer(store, [*history, *prompt(150, seed)], 65, keeps_reply)
            settle(site)
            if old_line != "goes on":  # As a full RAM tier would.
                site.core.ram.drop([e.record.key for e in site.core.ram.entries() if e.priority == Priority.STALE])
    assert site.flush()
    settle(site)
    site.stop()
    site.start()
    assert site.client().wait_ready(30)
    store = open_store(site, tiny.model(family))
    assert store.lookup([*regenerated, 9]).longest == before
    assert store.lookup([*history, 9]).longest >= len(history) - 1


@pytest.mark.parametrize("keeps_reply", [False, True])
def test_a_conversation_that_is_replayed_still_writes_only_its_latest_state(in_process, model, keeps_reply):
    site = in_process(budget=256 * MIB)
    store = open_store(site, model)
    for _ in range(2):
        history = []
        for seed in range(10):
            history = answer(store, [*history, *prompt(1000, seed)], 65, keeps_reply)
            settle(site)
    assert site.flush()
    assert states_written(site, len(history)) <= 2


def test_ram_writes_a_conversations_latest_state_before_it_drops_it(start_daemon, model):
    store = open_store(start_daemon("--budget", "8M"), model)
    histories = [chat(store, 2000, seed=seed) for seed in range(8)]
    assert [turn(store, [*history, 9]) for history in histories] == [2000] * 8


def test_a_prompt_that_rewrites_the_last_lines_restores_nearly_all(daemon, model):
    store, history = open_store(daemon, model), prompt(7000)
    turn(store, history)
    assert 6800 - 512 < turn(store, [*history[:6800], *prompt(300, 1)]) <= 6800
    assert states_written(daemon, 7300) == 0


def test_where_conversations_part_is_written_and_stays(daemon, model):
    store, document = open_store(daemon, model), prompt(2000)
    for seed in (1, 2):
        questions = prompt(6000, seed)
        for length in range(1000, 6001, 1000):
            turn(store, [*document, seed, *questions[:length]])
    daemon.restart()
    assert turn(store, [*document, 3, *prompt(50)]) == 2000


def test_old_state_leaves_the_ssd_before_any_conversation(start_daemon, model):
    daemon = start_daemon("--budget", "16M", "--disk-budget", "16M")
    store, first = open_store(daemon, model), prompt(3000, 1)
    turn(store, first)
    second = prompt(30_000)
    for length in range(2000, 30_001, 2000):
        turn(store, second[:length])
        assert daemon.flush()
    assert daemon.stats()["ssd"]["evictions"]
    daemon.evict(pb.EvictRequest(everything=True, ram_only=True))
    assert [store.lookup(history).longest for history in (first, second)] == [3000, 30_000]


def test_evicting_a_conversation_leaves_none_of_it_once_its_old_state_is_gone(daemon, model):
    store = open_store(daemon, model)
    history = chat(store, 5000)
    daemon.restart()
    assert store.evict([*history, *OPENER]).records
    assert daemon.stats()["models"] == []


@pytest.mark.parametrize(("length", "question"), [(9000, 30), (2048, 300)])
def test_a_checkpoint_that_many_questions_start_from_is_written(daemon, model, length, question):
    store, document = open_store(daemon, model), prompt(length)
    for seed in range(6):
        asked = [*document, seed + 3, *prompt(question, seed), *OPENER]
        list(store.stream_generate(tiny.tokenizer(), asked, 600 if seed == 5 else 4))
    daemon.restart()
    assert turn(store, [*document, 100, *prompt(question)]) == length


def test_a_named_checkpoint_lasts_where_an_automatic_one_stood(daemon, model):
    store, history = open_store(daemon, model), prompt(1400)
    for options in ({}, {"checkpoints": [1024]}):
        list(store.stream_generate(tiny.tokenizer(), history, 4, **options))
    daemon.restart()
    assert store.lookup(history[:1024]).longest == 1024


def test_a_quota_takes_spare_state_before_any_conversation(daemon, model):
    store = open_store(daemon, model, name="capped")
    histories = [chat(store, 4000, seed=seed) for seed in range(4)]
    assert daemon.cli("quota", "capped", "10M").returncode == 0
    assert [store.lookup(history).longest for history in histories] == [4000] * 4
    assert daemon.cli("quota", "capped", "4M").returncode == 0
    assert [store.lookup(history).longest for history in histories[::3]] == [0, 4000]


def test_a_quota_takes_no_conversation_for_state_that_a_slow_disk_has_yet_to_supersede(in_process, model):
    site, is_back = in_process(), threading.Event()
    store = open_store(site, model, name="capped")
    histories = [chat(store, 4000)]
    assert site.cli("quota", "capped", "10M").returncode == 0
    site.core.disk_thread.submit_task(is_back.wait)
    try:
        histories += [chat(store, 4000, seed=seed) for seed in range(1, 4)]
    finally:
        is_back.set()
    assert site.flush()
    assert [store.lookup(history).longest for history in histories] == [4000] * 4


def test_state_that_a_full_ssd_has_outlived_fails_no_flush(start_daemon, model):
    daemon = start_daemon("--disk-budget", "16M")
    chat(open_store(daemon, model), 2000)
    for seed in range(12):
        assert daemon.store().put(prompt(512, seed), noise(512)) and daemon.store().get(prompt(512, seed))
        until(lambda: not daemon.stats()["unwritten_bytes"])
    assert daemon.flush()
    assert [daemon.store().lookup(prompt(512, seed)).longest for seed in (10, 11)] == [512, 512]
