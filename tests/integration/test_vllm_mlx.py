"""The example that puts vllm-mlx on the store, on the older mlx-lm that it pins."""

import json
import os

import pytest

from caches import prompt
from harness import TESTS, python

LIBRARIES = TESTS.parent / ".tools" / "mlx-lm-0.31.3"
pytestmark = pytest.mark.skipif(
    not (LIBRARIES / "vllm_mlx").exists(), reason="vllm-mlx is not installed: `make test` does that"
)

WORKER = """
import json, sys
import mlx_lm, serve
from vllm_mlx.request import Request, SamplingParams
from vllm_mlx.scheduler import Scheduler, SchedulerConfig

assert mlx_lm.__version__ == "0.31.3"

def answer(model, tokenizer, text, has_cache):
    scheduler = Scheduler(model, tokenizer, SchedulerConfig(enable_prefix_cache=has_cache))
    request = Request("1", text, SamplingParams(max_tokens=8, temperature=0))
    scheduler.add_request(request)
    while scheduler.has_requests():
        scheduler.step()
    return tokenizer.decode(request.output_token_ids), request.cached_tokens

for folder, text in json.loads(sys.argv[1]).items():
    print(json.dumps([answer(*mlx_lm.load(folder), text, has_cache) for has_cache in (True, False)]))
"""


def results(code, argument, daemon):
    path = os.pathsep.join(map(str, [LIBRARIES, TESTS.parent / "examples" / "vllm-mlx"]))
    with python(code, json.dumps(argument), env={"PYTHONPATH": path, "KVSTORE_ADDRESS": daemon.address}) as worker:
        return [json.loads(line) for line in worker.stdout]


def test_its_next_turn_hits_after_a_restart_and_is_the_cold_one(daemon, saved):
    def answers(texts):
        return dict(zip(texts, results(WORKER, texts, daemon), strict=True))

    first = {str(saved(family)): "A long history. " * 20 for family in ("llama", "gemma3_text", "qwen3_next")}
    second = {folder: first[folder] + ours[0] + " And then?" for folder, (ours, _) in answers(first).items()}
    daemon.restart()
    for folder, (ours, cold) in answers(second).items():
        assert (ours[0], cold[1]) == (cold[0], 0)
        assert ours[1] >= len(first[folder])


BATCHING_WORKER = """
import json, sys
import mlx.core as mx, mlx_lm, serve
from vllm_mlx.request import Request, SamplingParams
from vllm_mlx.scheduler import Scheduler, SchedulerConfig

def run(scheduler, *prompts):
    requests = [Request(str(id(each)), each, SamplingParams(max_tokens=4, temperature=0)) for each in prompts]
    for request in requests:
        scheduler.add_request(request)
    while scheduler.has_requests():
        scheduler.step()
    for request in requests:
        scheduler.remove_finished_request(request.request_id)
    return [request.prompt_token_ids + request.output_token_ids for request in requests]

def hit(scheduler, tokens):
    cache, rest = scheduler.memory_aware_cache.fetch([*tokens, 5])
    length = len(tokens) + 1 - len(rest)
    if not length:
        return 0, 0
    cold = mlx_lm.models.cache.make_prompt_cache(model)
    model(mx.array([tokens[:length]]), cache=cold)
    ours, theirs = (model(mx.array([[5, 6, 7]]), cache=each) for each in (cache, cold))
    return length, mx.abs(ours - theirs).max().item()

folders, batches = json.loads(sys.argv[1])
for folder in folders:
    model, tokenizer = mlx_lm.load(folder)
    scheduler = Scheduler(model, tokenizer, SchedulerConfig(prefill_step_size=64))
    print(json.dumps([[hit(scheduler, tokens) for tokens in run(scheduler, *prompts)] for prompts in batches]))
"""


def test_a_prompt_that_was_padded_is_neither_stored_nor_live_and_the_others_hit(daemon, saved):
    families = ("falcon_h1", "qwen3_next", "gemma3_text", "llama")
    short, long, padded_late, longest, twin, other_twin = (
        [10 + number, *prompt(length, number)] for number, length in enumerate((20, 60, 100, 150, 50, 50))
    )
    batches = [[short, long], [longest, padded_late], [twin, other_twin], [short]]
    found = results(BATCHING_WORKER, [[str(saved(family)) for family in families], batches], daemon)
    for family, by_batch in zip(families, found, strict=True):
        lengths = [[length for length, _ in hits] for hits in by_batch]
        assert (lengths[0][0], lengths[1][1]) == (0, 0), family
        unpadded = [lengths[0][1], lengths[1][0], *lengths[2], *lengths[3]]
        for length, tokens in zip(unpadded, (long, longest, twin, other_twin, short), strict=True):
            assert length >= len(tokens), family
        assert max(error for hits in by_batch for _, error in hits) < 1e-4, family
