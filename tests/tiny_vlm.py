"""Real mlx-vlm models with few and random weights, their processors, and pictures for them."""

import base64
import importlib
import io
import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from PIL import Image

import tiny
from sweep.architectures import Architecture

mlx_vlm = pytest.importorskip("mlx_vlm", reason="mlx-vlm is not installed: it comes with the extra [vlm]")

# Their ids follow the end token's.
_QWEN_MARKS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
_GEMMA_MARKS = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_TEXT = tiny.BASE | {"vocab_size": 136}
_ROPE = {"type": "default", "mrope_section": [6, 5, 5]}
_QWEN = {
    "vision_start_token_id": 129,
    "image_token_id": 130,
    "vision_end_token_id": 131,
    "video_token_id": 132,
    "vocab_size": 136,
}
_QWEN_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": 64,
    "num_heads": 2,
    "patch_size": 16,
    "num_position_embeddings": 16,
}
CONFIGS = {
    "llama": _TEXT,
    "gemma3": {
        "text_config": _TEXT
        | tiny.CONFIGS["gemma3_text"]
        | {"model_type": "gemma3_text", "mm_tokens_per_image": 16, "query_pre_attn_scalar": 32},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "patch_size": 8,
            "image_size": 64,
        },
        "image_token_index": 130,
        "vocab_size": 136,
        "hidden_size": 64,
    },
    "qwen3_5": _QWEN
    | {
        "text_config": _TEXT
        | tiny.CONFIGS["qwen3_next"]
        | {"model_type": "qwen3_5", "rope_parameters": _ROPE | {"rope_theta": 1e4, "partial_rotary_factor": 1.0}},
        "vision_config": _QWEN_VISION | {"model_type": "qwen3_5", "deepstack_visual_indexes": []},
    },
    "qwen3_vl": _QWEN
    | {
        "text_config": _TEXT | {"model_type": "qwen3_vl_text", "rope_scaling": _ROPE},
        "vision_config": _QWEN_VISION | {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0]},
    },
}
"""A plain text model; and a window, a hybrid and a plain model with vision."""
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32}
_OTHERS = {
    "phi3": _TEXT | {"original_max_position_embeddings": 256, "rope_scaling": _LONG_ROPE},
    "llada2_moe": _TEXT | _EXPERTS | {"mask_token_id": 135, "pad_token_id": tiny.EOS},
}
_ONE_LAYER = _TEXT | {"num_hidden_layers": 1}
DRAFTERS = {
    "mtp": {"model_type": "qwen3_5_mtp", "text_config": CONFIGS["qwen3_5"]["text_config"]},
    "dflash": _ONE_LAYER
    | {"model_type": "qwen3_dflash", "block_size": 4, "mask_token_id": 135, "target_layer_ids": [0, 1]},
    "eagle3": {
        "model_type": "eagle3",
        "transformer_layer_config": _ONE_LAYER,
        "draft_vocab_size": 136,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    },
}

# It sorts a tool's keys, since we and the stock server give them in different orders.
_TEMPLATE = (
    "{% if tools %}[tools]{% for tool in tools %}{{ tool | tojson(sort_keys=true) }}{% endfor %}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content or [] %}"
    "{{ part.text if part.type == 'text' else 'VIDEO' if part.type == 'video' else 'IMAGE' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{% set tool_call = call.function %}"
    "<tool_call>{{ tool_call.name }} {{ tool_call.arguments | tojson }}</tool_call>{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking %}(...{% endif %}{% endif %}"
)


def _save_processor(family, folder):
    tokenizer, image, video = tiny.characters(), "", ""
    if family.startswith("qwen"):
        tokenizer.add_tokens(list(_QWEN_MARKS), special_tokens=True)
        image = "".join(_QWEN_MARKS[:3])
        video = image.replace("image", "video")
        pictures = {"patch_size": 16, "merge_size": 2, "min_pixels": 32 * 32, "max_pixels": 256 * 256}
        for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
            (folder / name).write_text(json.dumps(pictures))
    elif family == "gemma3":
        tokenizer.add_tokens(list(_GEMMA_MARKS.values()), special_tokens=True)
        image = _GEMMA_MARKS["boi_token"]
        pictures = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}}
        (folder / "preprocessor_config.json").write_text(json.dumps(pictures))
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 16}))
    tokenizer.chat_template, tokenizer.pad_token = _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video), "<eos>"
    tokenizer.save_pretrained(folder)
    if family == "gemma3":
        settings = folder / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | _GEMMA_MARKS))


def save(family, folder, seed=0, **changes):
    """A folder that mlx_vlm.load takes. The model writes only letters, so a reply has the length asked for."""
    folder.mkdir(parents=True)
    config = (CONFIGS | _OTHERS)[family] | {"model_type": family, "eos_token_id": tiny.EOS} | changes
    module = mlx_vlm.utils.get_model_and_args(config)[0]
    arguments = module.ModelConfig.from_dict(config)
    if "text_config" in config:
        arguments = mlx_vlm.utils.update_module_configs(arguments, module, config, ["text", "vision"])
    mx.random.seed(seed)
    weights = dict(tree_flatten(module.Model(arguments).parameters()))
    for name, array in weights.items():
        if name.endswith("lm_head.weight") or (family == "gemma3" and name.endswith("embed_tokens.weight")):
            is_letter = mx.array([code < 128 and chr(code).isalpha() for code in range(len(array))])[:, None]
            weights[name] = mx.where(is_letter, array, array / 100)  # Gemma's head is its embeddings.
        elif name.endswith("mm_input_projection_weight"):  # It starts as ones, which would make all images alike.
            weights[name] = mx.random.normal(array.shape)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    _save_processor(family, folder)
    return folder


def save_drafter(kind, folder):
    """A folder for --draft-model."""
    folder.mkdir(parents=True)
    module = mlx_vlm.utils.get_model_and_args(DRAFTERS[kind])[0]
    mx.random.seed(0)
    drafter = module.Model(module.ModelConfig.from_dict(DRAFTERS[kind]))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(drafter.parameters())), {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(DRAFTERS[kind]))
    return folder


def save_with_own_tokenizer(folder):
    """An Inkling whose tokenizer is code in its folder. Importing that makes the file `ran` beside it."""
    folder.mkdir(parents=True)
    architecture = Architecture("mlx_vlm", "inkling")
    weights = tree_flatten({"language_model": architecture.build().language_model.parameters()})
    mx.save_safetensors(str(folder / "model.safetensors"), dict(weights), {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(architecture.config() | {"model_type": "inkling"}))
    _save_processor("inkling", folder)
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(folder / 'ran')!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    settings = folder / "tokenizer_config.json"
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))
    return folder


def picture(seed):
    size = (96 + 32 * (seed % 2), 128, 3)
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, size, np.uint8))


def png(seed):
    """In base64."""
    picture(seed).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def url(seed):
    return f"data:image/png;base64,{png(seed)}"


def video_url(seed, folder):
    """Two seconds of noise."""
    cv2, path = importlib.import_module("cv2"), folder / f"{seed}.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 2, (64, 64))
    for frame in np.random.default_rng(seed).integers(0, 256, (4, 64, 64, 3), np.uint8):
        writer.write(frame)
    writer.release()
    return f"data:video/x-msvideo;base64,{base64.b64encode(path.read_bytes()).decode()}"


def save_adapter(model_folder, folder):
    model, _ = mlx_vlm.load(model_folder)
    config = {"num_layers": 2, "lora_parameters": {"rank": 2, "scale": 20.0, "dropout": 0.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "adapters.safetensors"), {"unused": mx.zeros(1)})
    adapted = importlib.import_module("mlx_vlm.trainer.peft.utils").apply_lora_layers(model, folder)
    weights = {name: mx.random.normal(array.shape) for name, array in tree_flatten(adapted.trainable_parameters())}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    return folder
