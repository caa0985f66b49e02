"""A window or hybrid model has checkpoints where later prompts part, and they outlast a restart."""

import random

import numpy as np
import pytest

import tiny
from caches import prompt
from harness import EVERYTHING, MIB, until
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.api import chat_completions
from kvstore_client.api.bodies import validate
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.messages import request as messages_api
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.request import ChatRequest, Message, Tool
from kvstore_client.tokens import common_length
from running import Runtime, cold
from scripted_chats import chat_model, user
from traces import Filler

LAYOUTS = {"hybrid": (16, 0, 0, 4096), "window": (16, 64, 64, 0)}
OPENER = [1, 2, 3, 4]


def prose(num_words, seed):
    words = random.Random(seed).choices(
        ["read", "the", "file", "and/or", "then", "edit", "it", "</b>", "/help"], k=num_words
    )
    return "\n".join(" ".join(words[at : at + 10]) for at in range(0, num_words, 10))


def agent(folder="/Users/ann/shop", day="Sat Jan 02 2027", rules=0, question=0):
    """Has a folder in its system prompt, and a date among the blocks before the user's own words."""
    tools = tuple(Tool(f"tool{n}", f"Reads /path/to/file. {prose(100, n)}") for n in range(4))
    system = f"{prose(400, f'rules{rules}')}\nWorking directory: {folder}\n{prose(400, 'more')}"
    context = (prose(400, "notes"), "\n", prose(400, "skills"), "\n", f"Today is {day}.\n{prose(400, 'end')}")
    return ChatRequest(messages=(Message("system", (system,)), user(*context, "\n", prose(600, question))), tools=tools)


def forget_all_but_the_ssd(site):
    assert site.flush()
    site.evict(pb.EvictRequest(everything=True, ram_only=True))


@pytest.fixture
def site(common_daemon):
    common_daemon.evict(EVERYTHING)
    return common_daemon


def serve(site, model, prepared):
    """Runs a prompt as a server does, in a new worker, and returns how much of it was restored."""
    with site.client() as client:
        runtime = Runtime(client, model)
        hints = {"system_end": prepared.system_end, "message_checkpoints": prepared.message_checkpoints}
        return runtime.finish(runtime.add(prepared.tokens, 2, **hints)).reused


def generate(site, model, tokens, tokenizer=None):
    with site.client() as client:
        first, *_ = client.for_model(model).stream_generate(tokenizer or tiny.tokenizer(), tokens, 2)
        return first.cached_tokens


@pytest.mark.parametrize(
    ("template", "layout", "caller"),
    [
        ("qwen3.5", "hybrid", "serve"),
        ("gemma4", "window", "serve"),
        ("qwen3.5", "hybrid", "stream_generate"),
        ("gpt-oss", "window", "stream_generate"),
    ],
)
def test_the_same_agent_in_another_folder_or_on_another_day_hits_the_first_time(site, template, layout, caller):
    model, chat = Filler(LAYOUTS[layout]), chat_model(template)

    def restored(prepared):
        return (
            serve(site, model, prepared)
            if caller == "serve"
            else generate(site, model, prepared.tokens, chat.tokenizer)
        )

    first = prepare_prompt(agent(), chat)
    restored(first)
    forget_all_but_the_ssd(site)
    changes = [{"folder": "/Users/ann/blog"}, {"rules": 1}]
    if caller == "serve":  # In a prompt's tokens, nothing shows where the user's own words begin.
        changes = [{"question": 1}, {"day": "Sun Jan 03 2027"}, *changes]
    for change in changes:
        other = prepare_prompt(agent(**change), chat)
        assert common_length(first.tokens, other.tokens) - restored(other) < 300, change


@pytest.mark.parametrize(("num_words", "pays"), [(400, False), (900, True)])
def test_a_boundary_between_blocks_gets_a_checkpoint_if_that_spares_enough(num_words, pays):
    requests = (
        ChatRequest(messages=(Message("system", (prose(num_words, 0), "\n", end)), user("Go.")))
        for end in (prose(400, 1), "Other.")
    )
    first, other = (prepare_prompt(each, chat_model("qwen3.5")) for each in requests)
    shared = common_length(first.tokens, other.tokens)
    assert any(shared - 4 < at <= shared for at in first.message_checkpoints(0)) == pays


@pytest.mark.parametrize("api", ["messages", "chat completions"])
def test_a_cache_control_mark_is_a_hint(api):
    chat = chat_model("qwen3.5")

    def plan(**mark):
        def blocks(seed):
            return [{"type": "text", "text": prose(300, seed), **mark}, {"type": "text", "text": prose(900, seed + 1)}]

        turns = [("user", blocks(0)), ("assistant", "Done."), ("user", blocks(2))]
        body = {"messages": [{"role": role, "content": content} for role, content in turns]}
        body["messages"][0]["content"].append({"type": "text", "text": "Go."})
        module, schema = (
            (messages_api, messages_api.MessagesBody)
            if api == "messages"
            else (chat_completions, chat_completions.ChatBody)
        )
        prepared = prepare_prompt(module.to_chat_request(validate(schema, body), None, MediaLoader(False)), chat)
        return {
            (chat.tokenizer.decode(prepared.tokens[:at].tolist())[-100:], each.role)
            for at, each in prepared.message_checkpoints(0).items()
        }

    added = plan(cache_control={"type": "ephemeral"}) - plan()
    assert {role for _, role in added} == {pb.Checkpoint.BRANCH, pb.Checkpoint.TURN}
    assert all(text[:90] in prose(300, 0 if role == pb.Checkpoint.BRANCH else 2)[-110:] for text, role in added)


@pytest.mark.parametrize(("system_tokens", "is_written"), [(100, False), (300, True)])
def test_a_large_state_is_not_written_to_spare_a_few_tokens(site, system_tokens, is_written):
    with site.client() as client:
        runtime, tokens = Runtime(client, Filler((16, 0, 0, 33 << 20))), prompt(system_tokens + 30)
        job = runtime.add(tokens, 1, system_end=system_tokens)
        runtime.finish(job)
        query = runtime.store.scope.query(job.seq.prompt.ids, len(tokens))
        assert system_tokens in runtime.store.scope.lookup(query)
        query.lasting = True
        assert (system_tokens in runtime.store.scope.lookup(query)) == is_written


def test_an_agent_that_keeps_three_screenshots_computes_only_from_the_one_that_it_drops(site):
    model, steps = Filler(LAYOUTS["hybrid"]), range(6)

    def history(last):
        tokens = prompt(1000)
        for step in steps[: last + 1]:
            screenshot = [126, *[-1 - step] * 140, 127] if last - step < 3 else [125] * 5
            tokens += [*prompt(500, step + 1), *screenshot]
        return [*tokens, *OPENER]

    with site.client() as client:
        runtime = Runtime(client, model)
        for step in steps:
            tokens = history(step)
            computed = len(tokens) - runtime.finish(runtime.add(tokens, 2)).reused
            if step > 3:
                assert computed < 1.05 * (len(tokens) - common_length(*map(np.array, (tokens, history(step - 1)))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_question_on_a_long_message_hits_after_a_restart(site, layout):
    model, document = Filler(LAYOUTS[layout]), prompt(6000)
    generate(site, model, [*document, 10, *prompt(40, 1), *OPENER])
    forget_all_but_the_ssd(site)
    assert generate(site, model, [*document, 11, *prompt(40, 2), *OPENER]) >= 6000 - 512


@pytest.mark.parametrize(
    ("layout", "budgets"),
    [
        ((256, 0, 0, 1 << 18), {"budget": 6 * MIB, "disk_budget": 32 * MIB}),
        ((256, 512, 512, 0), {"budget": 6 * MIB, "disk_budget": 32 * MIB}),
        ((256, 0, 0, 1 << 18), {"budget": 24 * MIB, "disk_budget": 0}),
    ],
)
def test_a_full_tier_takes_a_conversations_tail_and_not_all_its_state(in_process, layout, budgets):
    site, paused = in_process(**budgets), prompt(54_000, 1)
    store = site.client(live_bytes=0).for_model(Filler(layout))
    for history in (paused, prompt(54_000, 2)):
        for end in range(9000, len(history) + 1, 9000):
            list(store.stream_generate(tiny.tokenizer(), [*history[:end], *OPENER], 2))
            until(lambda: not (site.core.ram.usage().queued_records or site.core.pruner.backlog))
        site.flush()
    match = store.lookup(paused)
    assert 18_000 < match.matched < 50_000
    assert match.longest > match.matched - 18_000


@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1"])
def test_a_live_conversation_goes_on_though_the_daemon_has_had_to_evict_it(in_process, family):
    site, model, history = in_process(disk_budget=0), tiny.model(family), prompt(700)
    store = site.client().for_model(model)
    list(store.stream_generate(tiny.tokenizer(), [*history, *OPENER], 8))
    site.core.ram.drop([entry.record.key for entry in site.core.ram.entries()])
    assert store.lookup(history).longest == 0
    asked = [*history, 9, *OPENER]
    responses = list(store.stream_generate(tiny.tokenizer(), asked, 8))
    assert (responses[0].cached_tokens, [each.token for each in responses]) == (700, cold(model, asked, 8))
