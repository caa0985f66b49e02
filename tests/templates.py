"""Real chat templates, from the `trl` package, each on SmolLM2's tokenizer with the template's marks added."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import AddedToken, Tokenizer

FOLDER = Path(__file__).parent.parent / ".tools/trl/trl/chat_templates"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Family(NamedTuple):
    file: str
    format: str
    """How the scripted model writes for it."""
    ends: tuple[str, ...]
    marks: tuple[str, ...]


_QWEN_MARKS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
_QWEN = ("<|im_end|>",), (*_QWEN_MARKS, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_GEMMA_PAIRS = ("turn", "channel", "tool", "tool_call", "tool_response")
_GEMMA_MARKS = ('<|"|>', "<|think|>", "<|image|>", *(m for n in _GEMMA_PAIRS for m in (f"<|{n}>", f"<{n}|>")))
_HARMONY_MARKS = tuple(f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call", "return"))
FAMILIES = {
    "qwen3.5": Family("qwen3_5_think", "qwen", *_QWEN),
    "qwen3.6": Family("qwen3_6", "qwen", *_QWEN),
    "qwen3-coder": Family("qwen3_coder", "qwen", *_QWEN),
    "gemma4": Family("gemma4_v5", "gemma", ("<turn|>", "<|tool_response>"), _GEMMA_MARKS),
    "gpt-oss": Family("gptoss", "harmony", ("<|return|>", "<|call|>"), _HARMONY_MARKS),
}
NAMES = tuple(FAMILIES)


def source(name):
    """Returns a template, by one of `NAMES` or by the name of trl's file."""
    if not FOLDER.is_dir():
        pytest.skip("the real chat templates are not installed in .tools/trl", allow_module_level=True)
    return (FOLDER / f"{FAMILIES[name].file if name in FAMILIES else name}.jinja").read_text()


@functools.cache
def _vocabulary(marks):
    """Returns the text of a tokenizer.json, and the tokenizer."""
    cached = try_to_load_from_cache(_SMOLLM2, "tokenizer.json")
    core = Tokenizer.from_file(cached if isinstance(cached, str) else hf_hub_download(_SMOLLM2, "tokenizer.json"))
    # As in the real ones, Qwen's marks for reasoning and tools are added tokens that are not special.
    core.add_tokens([AddedToken(mark, special=mark not in _QWEN_MARKS, normalized=False) for mark in marks])
    return core.to_str(), core


def save_tokenizer(folder, name):
    """Writes a family's tokenizer and template. Returns the number of tokens, and the ids of those that end a reply."""
    family = FAMILIES[name]
    text, core = _vocabulary(family.marks)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>"}
    settings |= {"eos_token": family.ends[0], "pad_token": "<|endoftext|>", "clean_up_tokenization_spaces": False}
    (folder / "tokenizer.json").write_text(text)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(source(name))
    return core.get_vocab_size(), [core.token_to_id(end) for end in family.ends]
