"""An idle server computes what the next request will begin with, so that a client waits only for new text."""

import itertools
import json
import re
import time

import pytest

import caches
import scripted
from api_clients import APIS, Chat, Messages, Responses
from harness import until
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.insight.misses import explained_misses
from kvstore_client.tokens import as_tokens
from paced import PacedServer
from scripted import say, script, step
from servers import VlmServer, assistant, user

PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Reads a file.", "parameters": PATH}
FILE = "A line of the file that was read.\n" * 20
TOKENS = as_tokens(caches.prompt(80))
AHEAD = "of the next prompt ahead"
QUIET_SECONDS = 0.6
"""Longer than a server waits before it works ahead. A busy machine can only make a test that waits so long pass."""

_numbers = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("ahead") / "model", "qwen3.5")


@pytest.fixture(scope="module")
def server(folder, common_daemon):
    with PacedServer(folder, "--trust-remote-code", address=common_daemon.address) as server:
        yield server
        assert "Traceback" not in server.log


pytestmark = pytest.mark.xdist_group("work-ahead")


def talk_to(server, api=Chat):
    """Returns a conversation that shares nothing with another test's, and is of another client."""
    talk = api(server, "You are an agent.", [READ])
    talk.options["extra_body"] = {"cache_salt": f"ahead {next(_numbers)}"}
    return talk


def begin_loop(talk, num_calls):
    """Goes through a tool loop, but for its final answer."""
    calls = [step(reasoning=f"Look at {each}.", calls=[("read", {"path": str(each)})]) for each in range(num_calls)]
    talk.say(script(*calls))
    for _ in calls:
        talk.reply()
        talk.answer_calls(FILE)
    return talk


def reply_and_pause(talk):
    """Asks for a reply, and waits until the work ahead that it causes is done."""
    turn = talk.reply()
    logged = len(talk.server.log.rpartition("reused ")[0])
    until(lambda: AHEAD in talk.server.log[logged:])
    return turn


def waited_for(talk):
    """Returns the tokens that the next reply waits for. It must be the cold one."""
    turn = talk.reply()
    cold = talk_to(talk.server, type(talk))
    cold.system, cold.history = talk.system, talk.history[: -2 if isinstance(talk, Responses) else -1]
    answer = cold.reply(**cold.limit(50))
    assert (turn.text, answer.cached_tokens) == (answer.text, 0) and turn.text.startswith("Done: ")
    return turn.prompt_tokens - turn.cached_tokens


@pytest.mark.parametrize("api", APIS)
def test_a_message_after_a_tool_loop_waits_only_for_itself(server, api):
    talk = begin_loop(talk_to(server, api), 8 if api is Messages else 2)
    reply_and_pause(talk)
    assert waited_for(talk.say("Please sum up our conversation so far.")) < 25


def test_a_call_that_the_template_lays_out_otherwise_is_computed_while_its_tool_runs(server):
    written = f"<tool_call><function=read><parameter=path>{'a/long/path/' * 30}</parameter></function></tool_call>"
    talk = talk_to(server).say(say(raw=written))
    reply_and_pause(talk)
    assert talk.call_ids
    turn = talk.answer_calls("Yes.").reply()
    assert turn.prompt_tokens - turn.cached_tokens < 20


def test_a_cancel_in_a_tool_loop_is_followed_by_the_users_words(server):
    talk = talk_to(server).say(script(step(reasoning="Look.", calls=[("read", {})]), step("More. " * 3000)))
    talk.reply()
    messages = [{"role": "system", "content": talk.system}, *talk.answer_calls(FILE).history]
    with server.api.chat.completions.create(messages=messages, stream=True, max_tokens=9000, **talk.options) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    until(lambda: AHEAD in server.log.rpartition("reused ")[2])
    turn = talk.say(say("Stopped.")).reply()
    assert turn.prompt_tokens - turn.cached_tokens < 35


def test_it_learns_that_a_client_drops_reasoning(server):
    talk, waits = talk_to(server), []
    talk.say(script(*(step(reasoning="Hm. " * 40, calls=[("read", {"path": "a/" * 40 + each})]) for each in "ab")))
    talk.reply()
    for is_last in (False, True):
        talk.history[-1] = {key: value for key, value in talk.history[-1].items() if "reasoning" not in key}
        if is_last:
            until(lambda: AHEAD in server.log.rpartition("reused ")[2])
        turn = talk.answer_calls("Yes.").reply()
        waits.append(turn.prompt_tokens - turn.cached_tokens)
    assert waits[0] > 80 and waits[1] < 20


def test_it_rests_for_a_client_whose_predictions_go_unused_until_one_would_have_come_true(server):
    options = talk_to(server).options

    def ask(number):
        talk = Chat(server, f"Task {number}.")
        talk.options = options
        return talk.say(say("A long answer. " * 30, "Hm."))

    for number in range(4):
        reply_and_pause(ask(number))
    talk = ask(4)
    talk.reply()
    server.await_idle()
    turn = reply_and_pause(talk.say(say("Yes. " * 9, "Hm.")))
    assert turn.prompt_tokens - turn.cached_tokens > 120
    assert waited_for(talk.say("Go on.")) < 20


def test_misses_shows_what_a_request_waited_for_that_work_ahead_had_not_reached(daemon, launch, folder):
    server = launch(folder, "--trust-remote-code", "--prefill-step-size", 8, address=daemon.address, kind=PacedServer)
    talk = talk_to(server).say(say(reasoning="Look.", calls=[("read", {})]))
    first = talk.reply()
    talk.answer_calls(FILE * 8)
    with daemon.client() as client, server.holding_work_ahead(first.prompt_tokens + 50):
        talk.reply()
        server.await_idle()
        turn = talk.say("Go on.").reply()
        waited = turn.prompt_tokens - turn.cached_tokens
        assert waited > 150
        (row,) = until(lambda: explained_misses(client, 9))
    assert (row["kind"], row["restored"], row["count"]) == ("not_ready", turn.cached_tokens, 1)
    assert waited - 20 < row["tokens_lost"] < waited and "idle" in row["advice"]


def test_it_is_counted_apart_and_outlasts_a_restart_with_the_real_checkpoints(daemon, launch, folder):
    first = launch(folder, "--trust-remote-code", address=daemon.address)
    talk = begin_loop(Messages(first, "You are an agent.", [READ]), 2)
    reply_and_pause(talk)
    talk.say("Go on.").reply()
    stats = until(lambda: (stats := daemon.stats())["tokens_ahead_used"] > 400 and stats)
    assert stats["tokens_ahead"] >= stats["tokens_ahead_used"] > 400
    talk = begin_loop(talk, 2)
    before_the_answer = list(talk.history)
    reply_and_pause(talk)
    first.stop()
    stats = daemon.stats()
    facts = json.loads(daemon.cli("stats", "--json").stdout)
    assert facts["tokens_ahead"] > facts["tokens_ahead_used"] + 400
    assert f"{facts['tokens_ahead']:,} tokens, of which" in daemon.cli("stats").stdout
    assert stats["tokens_asked"] == sum(map(int, re.findall(r"reused \d+ of (\d+)", first.log.replace(",", ""))))
    daemon.restart()

    talk.server = second = launch(folder, "--trust-remote-code", address=daemon.address)
    until(lambda: "made the latest conversation live" in second.log)
    after = daemon.stats()
    assert (after["gets"], after["tokens_asked"]) == (0, stats["tokens_asked"])
    assert after["models"][0]["hits"] == stats["models"][0]["hits"]
    assert waited_for(talk.say("Go on.")) < 20
    assert "(live in this worker" in second.log
    talk.history = before_the_answer
    again = talk.reply()
    assert again.prompt_tokens - again.cached_tokens < 8


def test_a_server_that_stops_at_once_leaves_its_work_to_the_next(daemon, launch, folder):
    talk = begin_loop(Chat(launch(folder, "--trust-remote-code", address=daemon.address), "An agent.", [READ]), 2)
    talk.reply()
    talk.server.stop()
    talk.server = launch(folder, "--trust-remote-code", address=daemon.address)
    until(lambda: AHEAD in talk.server.log or "conversation live" in talk.server.log)
    assert waited_for(talk.say("Go on.")) < 20


def test_a_prediction_that_was_left_goes_with_any_eviction_or_later_turn(store, client):
    model, link = store.scope.model, client.link

    def leave(version=None):
        link.evictions.refresh()
        tokens, version = TOKENS.tobytes(), version or link.evictions.version
        link.leave_prediction(pb.LeavePredictionRequest(model=model, tokens=tokens, evictions_version=version))
        return link.latest(model).predicted == tokens

    assert store.put(TOKENS[:40], caches.plain(TOKENS[:40])) and leave()
    stale = link.evictions.version
    link.evict(pb.EvictRequest(tenant=pb.EvictRequest.Tenant(salt="another")))
    assert not link.latest(model).predicted and not leave(stale) and leave()
    assert store.put(TOKENS[::-1], caches.plain(TOKENS[::-1])) and store.get(TOKENS[:41]).length and leave()
    assert store.get(TOKENS[::-1]).length and link.latest(model).predicted  # A hit only changes which is the latest.
    assert store.put(TOKENS[:50], caches.plain(TOKENS[:50]))
    assert link.latest(model) == pb.LatestResponse(tokens=TOKENS[:50].tobytes())


def test_a_prediction_pushes_no_other_conversation_out(common_daemon, launch, folder):
    server = launch(folder, "--trust-remote-code", "--prompt-cache-size", 1, address=common_daemon.address)
    older, newer = begin_loop(talk_to(server), 1), begin_loop(talk_to(server), 1)
    older.reply()
    reply_and_pause(newer)
    time.sleep(QUIET_SECONDS)
    newer.say("Go on.").reply()
    assert "(live in this worker" in server.log.rpartition("reused ")[2]


def test_on_mlx_vlm_and_not_with_the_flag(common_daemon, launch, tmp_path):
    folder, waits = scripted.save(tmp_path / "model", "qwen3.5", "mlx-vlm"), []
    for flags in ([], ["--no-work-ahead"]):
        server = launch(folder, "--trust-remote-code", *flags, address=common_daemon.address, kind=VlmServer)
        talk = begin_loop(talk_to(server), 2)
        if flags:
            talk.reply()
            time.sleep(QUIET_SECONDS)
        else:
            reply_and_pause(talk)
        waits.append(waited_for(talk.say("Go on.")))
    assert waits[0] < 20 and waits[1] > 400


def test_after_a_swap_and_for_a_tenant_the_latest_conversation_is_made_live(daemon, launch, saved):
    model, other = str(saved("qwen3_next")), str(saved("llama"))
    server, chat = launch(model, address=daemon.address), [user("A long question. " * 40)]
    reply, *_ = server.chat(chat, cache_salt="tenant")
    server.chat([user("Hi.")], model=other)
    server.chat([user("A title?")])
    time.sleep(QUIET_SECONDS)
    assert "conversation live" not in server.log
    server.chat([user("A title?")], cache_salt="tenant")
    until(lambda: "conversation live" in server.log)
    _, num_tokens, cached = server.chat([*chat, assistant(reply), user("So?")], cache_salt="tenant")
    assert num_tokens - cached < 40 and "(live in this worker" in server.log.rpartition("reused ")[2]
