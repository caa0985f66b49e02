"""A part of the sweep over all architectures. `python -m sweep` runs the whole of it."""

import importlib
import importlib.util
import random

import pytest

from kvstore_client.models.step_rules import StepRule
from sweep.architectures import MLX_VLM, Architecture, discover
from sweep.checks import Case, Verdict, without_compiling
from sweep.configs import CONTEXT, ORIGINAL_CONTEXT
from sweep.exclusions import EXCLUDED

pytestmark = pytest.mark.xdist_group("vlm")

NTK, LONG_ROPE = "mlx_lm.llama:dynamic", "mlx_vlm.phi3:longrope"
RULED = [
    NTK,
    LONG_ROPE,
    "mlx_lm.phi3small",
    "mlx_lm.plamo3",
    "mlx_vlm.deepseek_v4",
    "mlx_vlm.gemma3n",
    "mlx_vlm.internlm2",
    "mlx_vlm.llada2_moe",
    "mlx_vlm.longcat_flash_ngram",
    "mlx_vlm.unlimited_ocr",
]
"""A case for each rule. The other cases that have one repeat these RoPE classes in other architectures."""
SEEDED = random.Random(0).sample([str(each) for each in discover() if str(each) not in EXCLUDED], 4)


@pytest.fixture
def check(common_daemon):
    def check(name, **options):
        architecture, _, variant = name.partition(":")
        if name.startswith(MLX_VLM) and not importlib.util.find_spec(MLX_VLM):
            pytest.skip("mlx-vlm is not installed: it comes with the extra [vlm]")
        return Case(Architecture(*architecture.split(".")), variant or None, client).check(**options)

    with common_daemon.client() as client, without_compiling():
        yield check


@pytest.mark.parametrize("name", RULED)
def test_a_model_that_depends_on_its_steps_has_the_right_rule(check, name):
    outcome = check(name)
    assert outcome.verdict is Verdict.RULED, outcome.detail


@pytest.mark.parametrize("name", SEEDED)
def test_a_seeded_part_of_the_architectures_passes(check, name):
    outcome = check(name)
    assert outcome.verdict is not Verdict.FAILED, outcome.detail


def test_long_rope_with_equal_factors_needs_no_rule(check):
    outcome = check("mlx_vlm.minicpm3:same_factors")
    assert outcome.verdict is Verdict.EQUAL, outcome.detail


@pytest.mark.parametrize(
    ("name", "rule", "complaint"),
    [
        (NTK, StepRule(), "it has no rule, but differs"),
        (LONG_ROPE, StepRule(), "it has no rule, but differs"),
        (LONG_ROPE, StepRule(ORIGINAL_CONTEXT + 1), "within its threshold"),
        (NTK, StepRule(CONTEXT - 8), "needless"),
        ("mlx_lm.llama", StepRule(unstorable="of a whim"), "resumes correctly"),
        ("mlx_lm.no_such_model", StepRule(), "does not build"),
    ],
)
def test_the_sweep_can_fail(check, name, rule, complaint):
    outcome = check(name, find_rule=lambda _: rule)
    assert outcome.verdict is Verdict.FAILED
    assert complaint in outcome.detail


@pytest.fixture
def serve(common_daemon):
    pytest.importorskip(MLX_VLM, reason="mlx-vlm is not installed: it comes with the extra [vlm]")
    check_serving = importlib.import_module("sweep.serving").check_serving
    with common_daemon.client() as client, without_compiling():
        yield lambda name: check_serving(Architecture(MLX_VLM, name), client)


@pytest.mark.parametrize(
    ("name", "sharing", "is_stored"),
    [
        ("gemma4", "batched", True),
        ("paddleocr_vl", "batched", True),
        ("jina_vlm", "taking turns", True),
        ("glm5_next", "taking turns", True),
        ("molmo_point", "taking turns", True),
        ("florence2", "taking turns", False),
    ],
)
def test_an_architecture_answers_under_the_scheduler_as_it_does_alone(serve, name, sharing, is_stored):
    served = serve(name)
    assert not served.problem
    assert (served.sharing.value, not served.unstored) == (sharing, is_stored)


@pytest.mark.parametrize(
    ("name", "rule", "value", "complaint"),
    [
        ("hunyuan_vl", "_WRONG_IN_A_BATCH", "", "differs by"),
        ("llama", "_WRONG_IN_A_BATCH", "llama", "for nothing"),
        ("qwen3_5", "_WRONG_IN_A_QUANTIZED_BATCH", "", "a quantized batch differs"),
        ("minicpmo", "_POSITIONS", (), "on the model"),
    ],
)
def test_the_sweep_under_the_scheduler_can_fail(serve, monkeypatch, name, rule, value, complaint):
    monkeypatch.setattr(f"kvstore_client.models.mlx_vlm.state.{rule}", value)
    assert complaint in serve(name).problem
