"""A seeded mix of concurrent chats, with shared prefixes, edits, cancels, swaps and restarts.

Every reply must be what the stock server gives for that prompt alone and cold.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from mix import Ask, Chat, assert_cold, assert_reuse, words

CHATS, ROUNDS, LAST_EDITS = 5, 7, 24
FLAGS = ("--prefill-step-size", 128, "--prompt-cache-size", 3)
# Each run swaps between two models, and most of its requests go to the first.
PAIRS = list(zip(tiny.CONFIGS, [*list(tiny.CONFIGS)[1:], "llama"], strict=True))


@pytest.mark.parametrize(("family", "other"), PAIRS)
def test_every_reply_is_the_cold_one(daemon, launch, saved, family, other):
    rng = random.Random(family)
    systems = [words(rng, 20, 150) for _ in range(2)]
    models = [str(saved(family))] * (CHATS - 1) + [str(saved(other))]
    chats = [Chat(random.Random(rng.random()), model, systems) for model in models]
    stock = launch(models[0], *FLAGS, "--prompt-cache-size", 0, stock=True)
    ours = launch(models[0], *FLAGS, address=daemon.address)
    restart_at, results = rng.randrange(2, ROUNDS - 1), []
    with ThreadPoolExecutor(CHATS) as pool:
        for number in range(ROUNDS):
            if number == restart_at:
                ours.stop()
                daemon.restart()
                log, ours = ours.log, launch(models[0], *FLAGS, address=daemon.address)
            ours.await_listening()
            asking = chats if rng.random() < 0.4 else chats[:-1]
            asks = [chat.next_ask(chats) for chat in asking]
            answers = list(pool.map(Ask.send, asks, [ours] * len(asks)))
            for chat, answer in zip(asking, answers, strict=True):
                chat.hear(answer)
            results += zip(asks, answers, strict=True)
        # Wrong rows in the middle of a prompt show only when another prompt ends there.
        long_asks = [ask for ask, _ in results if ask.model == models[0] and len(ask.messages[-1]["content"]) > 100]
        asks = [ask.cut_short(rng) for ask in rng.choices(long_asks, k=LAST_EDITS)]
        results += zip(asks, pool.map(Ask.send, asks, [ours] * len(asks)), strict=True)

    for ask, answer in sorted(results, key=lambda result: result[0].model):
        assert_cold(ask, answer, stock, seed=0)  # A seed keeps it out of mlx-lm's batches.
    assert_reuse(results)
    assert "Traceback" not in log + ours.log
