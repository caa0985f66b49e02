"""The example that puts vllm-mlx on the store, on the older mlx-lm that it pins."""

import json
import os

import pytest

from harness import TESTS, python

LIBRARIES = TESTS.parent / ".tools" / "mlx-lm-0.31.3"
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


@pytest.mark.skipif(not (LIBRARIES / "vllm_mlx").exists(), reason="vllm-mlx is not installed: `make test` does that")
def test_its_next_turn_hits_after_a_restart_and_is_the_cold_one(daemon, saved):
    path = os.pathsep.join(map(str, [LIBRARIES, TESTS.parent / "examples" / "vllm-mlx"]))

    def answers(texts):
        with python(WORKER, json.dumps(texts), env={"PYTHONPATH": path, "KVSTORE_ADDRESS": daemon.address}) as worker:
            return dict(zip(texts, map(json.loads, worker.stdout), strict=True))

    first = {str(saved(family)): "A long history. " * 20 for family in ("llama", "gemma3_text", "qwen3_next")}
    second = {folder: first[folder] + ours[0] + " And then?" for folder, (ours, _) in answers(first).items()}
    daemon.restart()
    for folder, (ours, cold) in answers(second).items():
        assert (ours[0], cold[1]) == (cold[0], 0)
        assert ours[1] >= len(first[folder])
