"""Where a prefill's steps end, and where it takes checkpoints."""

import pytest
from mlx_lm.models import cache as lm

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.planning import PlannedCheckpoint, Prompt, plan_checkpoints
from kvstore_client.caching.settings import Settings
from kvstore_client.models.step_rules import StepRule
from kvstore_client.tokens import as_tokens

TURN, USER, BRANCH, PUT = pb.Checkpoint.TURN, pb.Checkpoint.USER, pb.Checkpoint.BRANCH, pb.Checkpoint.PUT


def cold_run(length, threshold=None, has_reply=True, **settings):
    return ColdRun.of(StepRule(threshold), Settings(**settings), [lm.KVCache()], 100, length, has_reply)


def roles(ids, cold=None, start=0, matched=0, cuts_anywhere=False, of_messages=None, **hints):
    ids = as_tokens(ids)
    prompt = Prompt(ids, ids, len(ids) - 4, **hints)
    plan = plan_checkpoints(prompt, cold or cold_run(len(ids)), start, matched, cuts_anywhere, of_messages or {})
    return {at: each.role for at, each in sorted(plan.items())}


def test_a_plain_cache_needs_only_intervals_and_the_opener():
    assert roles([1] * 1000, cuts_anywhere=True, matched=300, system_end=50) == {400: TURN, 800: TURN, 996: TURN}


def test_state_is_kept_where_prompts_part():
    hints = {"system_end": 50, "ends_with_user": True, "named_checkpoints": [7]}
    plan = roles([1] * 600, matched=300, of_messages={550: PlannedCheckpoint()}, **hints)
    assert plan == {7: PUT, 50: BRANCH, 256: TURN, 300: TURN, 400: TURN, 550: TURN, 596: USER}


def test_nothing_is_planned_behind_a_hit_or_just_past_it():
    assert roles([1] * 600, start=290, matched=300, system_end=50) == {596: TURN}


def test_no_checkpoint_lies_inside_an_image():
    assert roles([1] * 100 + [-5] * 100 + [1] * 30, matched=150) == {100: TURN, 226: TURN}


def test_past_a_threshold_checkpoints_lie_on_the_grid():
    assert roles([1] * 550, cold_run(550, threshold=200), matched=130, system_end=50) == dict.fromkeys(
        (100, 200, 400, 500), TURN
    )


@pytest.mark.parametrize(
    ("length", "threshold", "start", "ends", "reusable"),
    [
        (251, None, 30, [130, 230, 250], 4194304),
        (251, 250, 30, [130, 230, 250], 250),
        (251, 249, 100, [200, 250], 200),
        (201, 0, 0, [100, 200], 200),
    ],
)
def test_steps_and_what_may_be_reused(length, threshold, start, ends, reusable):
    cold, taken = cold_run(length, threshold), [start]
    while taken[-1] < cold.prefill_end:
        taken.append(min(cold.step_end(taken[-1], is_float=False), cold.prefill_end))
    assert (taken[1:], cold.reusable_length) == (ends, reusable)


@pytest.mark.parametrize(
    ("length", "has_reply", "float_end"), [(50, True, 150), (171, True, 170), (900, True, 200), (171, False, 200)]
)
def test_a_cache_is_quantized_at_the_end_of_the_step_that_reaches_the_start(length, has_reply, float_end):
    cold = cold_run(length, has_reply=has_reply, kv_bits=4, quantized_kv_start=150)
    assert (cold.float_end, cold.usual_float_end) == (float_end, 200)
