"""What `misses` makes of agents' prompts, as real templates lay them out."""

import dataclasses
import json

import pytest

import scripted
from api_clients import Chat
from caches import hybrid, plain
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.request import ChatRequest, Message, Tool, ToolCall
from kvstore_client.insight.misses import explained_misses
from scripted_chats import CLOCK, WRITE, chat_model, folder, user
from servers import Server


def prose(name, count=20):
    return " ".join(f"{name} {number} says {number * 7919 % 1000} times no." for number in range(count))


def loop(name, reasoning=None):
    call = Message("assistant", (), reasoning, (ToolCall(name, "write", json.dumps({"path": name, "count": 1})),))
    return call, Message("tool", (prose(name),), tool_call_id=name)


HISTORY = (user("Do the task."), *loop("first"), *loop("second"))
LONG_TOOL = Tool("read", prose("Hint", 60), WRITE.parameters)


def chat(system="Be brief.", history=HISTORY, tools=(LONG_TOOL, WRITE), last="Stay calm."):
    return ChatRequest(messages=(Message("system", (f"{prose('Rule')}\n{system}\n{last}",)), *history), tools=tools)


@pytest.fixture
def misses_of(in_process):
    client = in_process().client()

    def run(template, *requests, cache=plain):
        """Returns the rows, and how many tokens the last request had to compute."""
        store = client.for_id(name := f"model {client.stats()['gets']}")
        store.identity.tokenizer = str(folder(template))
        for request in requests:
            tokens = prepare_prompt(request, chat_model(template)).tokens.tolist()
            computed = len(tokens) - store.get(tokens).length
            store.put(tokens, cache(tokens, width=2))
        return [row for row in explained_misses(client, 100) if row["model"] == name], computed

    return run


SUMMARY = user("This session is continued from an earlier conversation. Here is a summary of it: " + prose("Fact"))
CHANGES = [
    ("clock", chat("It is 9:05."), chat("It is 9:06.")),
    ("clock", chat("Today is January 2nd."), chat("Today is January 3rd.")),
    ("clock", chat("Today's date: Sat Jan 02 2027"), chat("Today's date: Sun Jan 03 2027")),
    ("other_folder", chat("Working directory: /Users/ann/shop"), chat("Working directory: /Users/ann/blog")),
    ("other_folder", chat("<cwd>/tmp/a1b2c3d4/app</cwd>"), chat("<cwd>/tmp/a1b2c3d4/app-2</cwd>")),
    ("tool_added", chat(), chat(tools=(LONG_TOOL, WRITE, CLOCK))),
    ("tool_added", chat(), chat(tools=(LONG_TOOL, CLOCK, WRITE))),
    ("tool_removed", chat(tools=(LONG_TOOL, WRITE, CLOCK)), chat()),
    ("tool_changed", chat(), chat(tools=(dataclasses.replace(LONG_TOOL, description=prose("Hint", 61)), WRITE))),
    ("reordered_tools", chat(), chat(tools=(WRITE, LONG_TOOL))),
    ("compaction", chat(), chat(history=(SUMMARY, *HISTORY[3:]))),
    ("compaction", chat(), chat(history=(*HISTORY, user("Write a summary of this conversation.")), tools=())),
    ("new_chat", *(chat(history=(user(text), user(prose("Note")))) for text in ("Why?", "How?"))),
    ("result_changed", chat(), chat(history=(*HISTORY[:2], dataclasses.replace(HISTORY[2], content=()), *HISTORY[3:]))),
    ("edited", chat(), chat(history=(user("Do the other task."), *HISTORY[1:]))),
    ("edited", chat(history=(user("Why?"),)), chat(history=(user("How?"),), last="Stay cheerful.")),
]


@pytest.mark.parametrize("template", ["qwen3.6", "gemma4", "gpt-oss"])
def test_what_an_agent_changes_is_named(misses_of, template):
    for number, (cause, *requests) in enumerate(CHANGES):
        assert [row["cause"] for row in misses_of(template, *requests)[0]] == [cause], number


def test_only_what_had_been_computed_is_lost(misses_of):
    (alone,), computed = misses_of("qwen3.6", chat("It is 9:05."), chat("It is 9:06."))
    (longer,), more = misses_of("qwen3.6", chat("It is 9:05."), chat("It is 9:06.", (*HISTORY, *loop("third"))))
    assert more > computed + 200
    assert computed - 8 <= longer["tokens_lost"] <= alone["tokens_lost"] <= computed
    (short,), computed = misses_of("qwen3.6", chat(), chat(history=(*HISTORY[:3], *loop("other"))), cache=hybrid)
    assert short["kind"] == "no_checkpoint"
    assert short["matched"] <= short["tokens_lost"] < computed - 200


def test_a_chats_history_is_found_among_later_chats_with_the_same_start(misses_of):
    others = [chat(history=(user(prose(name, 60)),)) for name in ("One", "Two")]
    (row,), computed = misses_of("qwen3.6", chat(), *others, chat(tools=(WRITE,)))
    assert row["tokens_lost"] > computed - 16


def test_new_questions_and_other_agents_lose_nothing(misses_of):
    questions = [chat(history=(user(text),)) for text in ("Is it 9:05?", "Is it 9:06?", prose("Fact"), "See /tmp/a.")]
    other = ChatRequest(messages=(Message("system", ("Write a title.",)), user("Do the task.")))
    assert misses_of("qwen3.6", *questions, other)[0] == []


@pytest.mark.parametrize("template", ["qwen3.5", "gemma4", "gpt-oss"])
def test_dropped_reasoning_is_one_row_with_the_calls_and_results_after_it(misses_of, template):
    history, requests = (), []
    for task in ("first", "second", "third"):
        history += (user(f"Do the {task} task."), *loop(task, prose(task.upper())))
        requests.append(dataclasses.replace(chat(history=history), template_arguments={"preserve_thinking": False}))
        history += (Message("assistant", ("Done.",)),)
    (row,), _ = misses_of(template, *requests)
    assert (row["cause"], row["count"]) == ("reasoning_dropped", 2)
    result = len(chat_model(template).tokenizer.encode(prose("first")))
    assert result < row["tokens_lost"] / 2 < result + 80


def test_a_served_tool_loop_has_no_rows_and_a_user_of_serve_is_not_sent_to_serve(daemon):
    tool = {"name": "write", "description": "Writes.", "parameters": WRITE.parameters}
    # The template writes these calls otherwise than the model did, so each prompt parts from the last reply.
    raw = "<tool_call>\n<function=write>\n<parameter=path>\n{}\n</parameter>\n\n</function>\n</tool_call>"
    steps = [scripted.step(reasoning="Hm.", raw=raw.format(number)) for number in range(8)]
    with Server(folder("qwen3.6"), "--trust-remote-code", address=daemon.address) as server:
        talk = Chat(server, prose("Rule"), [tool], False)
        talk.say(scripted.script(*steps)).reply()
        for number in range(8):
            talk.answer_calls(prose(f"Line{number}", 8)).reply()
        assert json.loads(daemon.cli("misses", "--json").stdout) == []
        for question in ("Why?", "How?"):
            server.chat([{"role": "user", "content": f"{prose('Page', 12)} {question} {prose(question, 40)}"}])
    (row,) = json.loads(daemon.cli("misses", "--json").stdout)
    assert (row["kind"], "serve" in row["advice"]) == ("no_checkpoint", False)
