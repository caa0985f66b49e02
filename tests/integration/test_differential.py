"""A seeded mix of concurrent chats, with shared prefixes, edits, cancels, swaps and restarts.

Every reply must be what the stock server gives for that prompt alone and cold.
"""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest

import tiny
from mix import Ask, Chat, any_length, assert_cold, assert_reuse, checkpoints, cut_at, rendered, words
from paced import PacedServer
from servers import assistant, user

CHATS, ROUNDS, LAST_EDITS = 5, 7, 24
STEP, QUANTIZED_FROM, ROPE_THRESHOLD = 128, 300, tiny.DYNAMIC_ROPE["max_position_embeddings"]
FLAGS = ("--prefill-step-size", STEP, "--prompt-cache-size", 3)
# Each run swaps between two models, and most of its requests go to the first.
PAIRS = list(zip(tiny.CONFIGS, [*list(tiny.CONFIGS)[1:], "llama"], strict=True))
PLAIN = ("llama", "deepseek_v3", "phi3")


def rule_of(family):
    return any_length if family in PLAIN else checkpoints


@pytest.mark.parametrize(("family", "other"), PAIRS)
def test_every_reply_is_the_cold_one(daemon, launch, saved, family, other):
    run_mix(daemon, launch, family, {str(saved(each)): rule_of(each) for each in (family, other)})


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_across_the_start_of_quantizing(daemon, launch, saved, family):
    whole_step = -(-QUANTIZED_FROM // STEP) * STEP

    def servable(prompt, earlier):
        if len(earlier.prompt) <= whole_step:  # Its float rows are kept.
            is_float = len(earlier.prompt + earlier.reply) < QUANTIZED_FROM
            return rule_of(family)(prompt, earlier if is_float else earlier._replace(reply=""))
        length = rule_of(family)(prompt, earlier)
        return length if length >= whole_step else 0

    flags = ("--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", QUANTIZED_FROM)
    run_mix(daemon, launch, f"quantized {family}", {str(saved(family)): servable}, *flags)


def test_with_a_draft_model(daemon, launch, saved):
    run_mix(daemon, launch, "drafts", {str(saved("llama")): any_length}, "--draft-model", saved("llama"))


def test_with_a_rope_that_goes_by_the_steps_end(daemon, launch, tmp_path):
    def servable(prompt, earlier):
        is_long, was_long = (len(each) - 1 > ROPE_THRESHOLD for each in (prompt, earlier.prompt))
        if is_long and was_long:
            return any_length(prompt, earlier._replace(prompt=earlier.prompt[:-1], reply="")) // STEP * STEP
        return 0 if is_long or was_long else any_length(prompt, earlier)

    run_mix(daemon, launch, "rope", {str(tiny.save("llama", tmp_path / "model", **tiny.DYNAMIC_ROPE)): servable})


CASES = [(True, True), (False, False), (False, True), (True, False), (True, True), (True, True)]
"""Whether the next request cuts the work ahead short, and whether it is the one that was predicted."""
RELAYING_TEMPLATE = tiny.TEMPLATE.replace("[{{ m.role }}]", "[{{ m.role }}{{ '!' * loop.last }}]")
"""It lays the last message out otherwise than the history, so each next turn begins with much that is not stored."""


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_with_work_ahead(daemon, launch, saved, family):
    """A request comes once the work has begun, or once it is done. Edits and other chats prove predictions wrong."""
    rng, model = random.Random(f"ahead {family}"), str(saved(family))
    flags = ("--prefill-step-size", 16, "--chat-template", RELAYING_TEMPLATE)
    stock = launch(model, *flags, "--prompt-cache-size", 0, stock=True)
    ours, messages, results, outcomes = launch(model, *flags, address=daemon.address, kind=PacedServer), [], [], []
    for number, (is_cut_short, is_right) in enumerate(CASES):
        ask = Ask(model, [*messages[-2:], user(words(rng, 300, 400))], rng.randint(1, 20), number % 2 == 0, None)
        stored = len(rendered(replace(ask, messages=ask.messages[:-1], opener=False)))
        with ours.holding_work_ahead(stored + 16) if is_cut_short else nullcontext():
            results.append((ask, answer := ask.send(ours)))
            ours.await_idle()
            messages = [*ask.messages, assistant(answer.text)]
            history = messages if is_right else cut_at(rng, messages, rng.choice([-2, -1]))
            follower = replace(ask, messages=[*history, user(words(rng, 1, 10))], max_tokens=4)
            results.append((follower, answer := follower.send(ours)))
        if is_right and answer.cached_tokens > stored:
            outcomes.append("taken over" if answer.prompt_tokens - answer.cached_tokens > 50 else "used whole")
    for ask, answer in results:
        assert_cold(ask, answer, stock, seed=0)
    assert outcomes == ["taken over", "used whole", "taken over", "taken over"] and "Traceback" not in ours.log


def run_mix(daemon, launch, seed, servable, *more_flags):
    """Most chats go to the first model of `servable`, and one to the last."""
    rng, flags = random.Random(seed), (*FLAGS, *more_flags)
    systems = [words(rng, 20, 150) for _ in range(2)]
    models = [next(iter(servable))] * (CHATS - 1) + [list(servable)[-1]]
    chats = [Chat(random.Random(rng.random()), model, systems) for model in models]
    stock = launch(models[0], *flags, "--prompt-cache-size", 0, stock=True)
    ours = launch(models[0], *flags, address=daemon.address)
    restart_at, rounds = rng.randrange(2, ROUNDS - 1), []
    with ThreadPoolExecutor(CHATS) as pool:
        for number in range(ROUNDS):
            if number == restart_at:
                ours.stop()
                daemon.restart()
                log, ours = ours.log, launch(models[0], *flags, address=daemon.address)
            ours.await_listening()
            asking = chats if rng.random() < 0.4 else chats[:-1]
            asks = [chat.next_ask(chats) for chat in asking]
            answers = list(pool.map(Ask.send, asks, [ours] * len(asks)))
            for chat, answer in zip(asking, answers, strict=True):
                chat.hear(answer)
            rounds.append(list(zip(asks, answers, strict=True)))
        # Wrong rows in the middle of a prompt show only when another prompt ends there.
        asked = (ask for results in rounds for ask, _ in results)
        long_asks = [ask for ask in asked if ask.model == models[0] and len(ask.messages[-1]["content"]) > 100]
        asks = [ask.cut_short(rng) for ask in rng.choices(long_asks, k=LAST_EDITS)]
        rounds.append(list(zip(asks, pool.map(Ask.send, asks, [ours] * len(asks)), strict=True)))

    for ask, answer in sorted(itertools.chain(*rounds), key=lambda result: result[0].model):
        assert_cold(ask, answer, stock, seed=0)  # A seed keeps it out of mlx-lm's batches.
    assert_reuse(rounds, servable)
    assert "Traceback" not in log + ours.log
