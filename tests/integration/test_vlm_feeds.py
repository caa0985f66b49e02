"""mlx-vlm's models under the scheduler, in the cases that the sweep's text prompts do not reach."""

import gc
import importlib

import mlx.core as mx
import pytest

import tiny_vlm  # noqa: F401  It skips these tests if mlx-vlm is not installed.
from kvstore_client.tokens import Image, with_images
from sweep.architectures import MLX_VLM, Architecture
from sweep.checks import without_compiling
from sweep.comparing import random_tokens

serving = importlib.import_module("sweep.serving")

pytestmark = pytest.mark.xdist_group("vlm")

ONE_STEP = 2048


@pytest.fixture
def start(common_daemon):
    def start(name, **options):
        module = Architecture(MLX_VLM, name).build()
        return module, serving.Runner(module, client, **options)

    with common_daemon.client() as client, without_compiling():
        yield start


def with_image(module, opening, seed):
    """A turn whose image lies past the first step. Its features are given, so that no vision tower runs."""
    config, is_hunyuan = module.config, module.config.model_type == "hunyuan_vl"
    size = 4 * 5 + 2 if is_hunyuan else 4 * 4  # Hunyuan adds a token to each row, and one at each end.
    begin = config.image_start_token_id if is_hunyuan else config.vision_start_token_id
    prompt = [*opening, begin, *[config.image_token_id] * size, *random_tokens(9, seed)]
    features = mx.random.normal((size, 64), key=mx.random.key(seed))
    arrays = {"pixel_values": mx.zeros((64, 1)), "image_grid_thw": mx.array([[1, 8, 8]])}
    arrays["cached_image_features"] = features[None] if is_hunyuan else features
    if is_hunyuan:  # Its processor gives these. The model reads only as many as it needs.
        arrays["position_ids"] = mx.tile(mx.arange(256), (1, 4, 1))
        arrays["position_ids"][0, 1:, len(opening) + 2 : len(opening) + size] = mx.arange(size - 2) % 5
    ids = list(with_images(prompt, [Image(bytes([seed]), len(opening) + 1, size)]))
    return serving.Turn(prompt, random_tokens(4, seed), arrays, ids)


@pytest.mark.parametrize(("name", "text_hit"), [("glm4v", 41), ("hunyuan_vl", 0)])
def test_an_image_keeps_its_positions_on_a_model_that_holds_them_itself(start, name, text_hit):
    (module, runner), opening = start(name), random_tokens(40, 0)
    first = [with_image(module, opening, 1), with_image(module, random_tokens(35, 5), 2)]
    runner.run(first)
    later = [first[0].followed_by(random_tokens(7, 3), [30, 31]), with_image(module, opening, 4)]
    runner.run(later)
    assert [turn.reused for turn in later] == [len(first[0].prompt) + 4, text_hit]
    serving.check_logits(module, first + later, ONE_STEP)


def test_embeddings_are_freed_after_the_prompt_and_made_again_after_a_restart(start):
    module, runner = start("qwen3_vl")
    embed, embedded = module.get_input_embeddings, []
    ballast = 8 << 20

    def with_ballast(*arguments, **options):
        """Makes the embeddings a view of a large buffer, so that they show in MLX's memory."""
        features = embed(*arguments, **options)
        rows = features.inputs_embeds
        buffer = mx.concatenate([rows, mx.zeros((1, ballast // 4 // 64, 64))], axis=1)
        features.inputs_embeds = buffer[:, : rows.shape[1]]
        embedded.append(rows.shape[1])
        return features

    turn = serving.Turn(random_tokens(70, 0), random_tokens(12, 1))
    runner.run([serving.Turn(random_tokens(5, 2), [30])])  # Admission traces the model once.
    gc.collect()
    module.get_input_embeddings, before = with_ballast, mx.get_active_memory()
    seq = runner.add(turn)
    runner.scheduler.step()
    assert mx.get_active_memory() > before + ballast // 2
    while len(seq.reply) < 4:
        runner.scheduler.step()
    assert mx.get_active_memory() < before + ballast // 2
    turn.script.undo_draw()
    runner.scheduler._restart(seq)
    runner.run([])
    assert (embedded, turn.error) == ([70, 70], None)
    serving.check_logits(module, [turn])


def test_a_model_that_switches_its_weights_runs_alone_on_those_of_its_own_request(start, common_daemon):
    module, _ = start("phi4mm")
    module._base_weights, module._active_lora = {"any": 1}, "speech"
    module.apply_vision_lora = lambda: setattr(module, "_active_lora", "vision")
    with common_daemon.client() as client:
        runner = serving.Runner(module, client)
        runner.run([serving.Turn(random_tokens(9, seed), random_tokens(6, seed)) for seed in (0, 1)])
    assert (module._active_lora, runner.batch_steps) == ("vision", 0)


def test_a_model_that_takes_no_text_alone_is_admitted_and_served(start):
    module, runner = start("nemotron_parse")
    encoded = mx.random.normal((1, 6, module.config.text_config.d_model))
    turn = serving.Turn(random_tokens(3, 0), random_tokens(4, 0), {"encoder_outputs": encoded})
    runner.run([turn])
    serving.check_logits(module, [turn])
