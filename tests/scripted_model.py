"""The `model_file` of scripted.py's models, for either engine. It runs only as a copy in a model's folder."""

import functools
import importlib
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from tokenizers import Tokenizer

FOLDER = Path(__file__).parent
CONFIG = json.loads((FOLDER / "config.json").read_text())
FORMAT, IS_VLM = CONFIG["format"], CONFIG["engine"] == "mlx-vlm"
HEADS, WIDTH, MODULUS = 2, 4, 65521
QUOTE = '<|"|>'
REASONING_END = {"qwen": "</think>", "gemma": "<channel|>", "harmony": "<|end|>"}[FORMAT]
RESULT = {"qwen": "</tool_response>", "gemma": "<tool_response|>", "harmony": " to=assistant<|channel|>"}[FORMAT]
SHELLS = {
    "Bash": {"command": "echo kvstore", "description": "Print a word"},
    "bash": {"command": "echo kvstore", "description": "Print a word"},
    "exec_command": {"cmd": "echo kvstore"},
    "shell_command": {"command": "echo kvstore"},
    "shell": {"command": ["echo", "kvstore"]},
}
CLOSERS = (REASONING_END, QUOTE, "<|message|>", '"', "}", "]", "</", "\n", ",", ":", "1")
"""After the end tokens, these are its choices when a constraint forbids its script."""
WORDS = (" red", " green", " blue", " black", " white", " brown", " pink")

caches = importlib.import_module("mlx_vlm.models.cache" if IS_VLM else "mlx_lm.models.cache")


@functools.cache
def tokenizer():
    return Tokenizer.from_file(str(FOLDER / "tokenizer.json"))


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False).ids


def decode(ids):
    return tokenizer().decode(ids.tolist(), skip_special_tokens=False)


def places(ids, mark):
    return np.flatnonzero(ids == tokenizer().token_to_id(mark))


def turn_start(ids):
    """Returns where the model's turn begins, with any part of it that the prompt holds; or None in a completion."""
    if FORMAT == "qwen":
        found = places(ids, "<|im_start|>")
    elif FORMAT == "gemma":
        found = np.concatenate([places(ids, "<|turn>"), places(ids, "<tool_response|>")])
    else:
        starts, role = places(ids[:-1], "<|start|>"), encode("assistant")[0]
        others = starts[ids[starts + 1] != role]
        found = starts[starts > others[-1]][:1] if len(others) else others
    return int(found.max()) + 1 if len(found) else None


def current_task(text):
    """Returns the conversation since the model last answered without a call."""
    if FORMAT == "harmony":
        return text.rpartition("<|channel|>final")[2]
    mark = "<|im_start|>" if FORMAT == "qwen" else "<|turn>"
    turns = text.split(mark)
    for index in reversed(range(len(turns) - 1)):
        is_ours = turns[index].startswith(("assistant", "model"))
        if is_ours and not turns[index].endswith(("</tool_call><|im_end|>\n", "<tool_response|><turn|>\n")):
            return mark.join(turns[index + 1 :])
    return text


def directive(text):
    """Returns the last directive's steps, and the text after it."""
    if (at := text.rfind("SCRIPT[")) >= 0:
        try:
            steps, end = json.JSONDecoder().raw_decode(text, at + len("SCRIPT"))
            return steps, text[end:]
        except ValueError:  # A prefill's step has ended inside it.
            pass
    return None, text


def choose_step(text):
    steps, since = directive(current_task(text))
    if steps is None:
        offers = r'"name": "{0}"|<name>{0}</name>|declaration:{0}\{{|type {0} = '
        shell = next((name for name in SHELLS if re.search(offers.format(name), text)), None)
        steps = [{"reasoning": "I will try the shell.", "calls": [(shell, SHELLS[shell])]}] if shell else []
    results = since.count(RESULT)
    for step in steps:
        if results <= 0:
            return step
        results -= len(step.get("calls", ())[: 1 if FORMAT == "harmony" else None])
    return {"reasoning": "I can answer now.", "text": "Done: {digest}"}


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def qwen_call(name, arguments):
    as_python = str if CONFIG["template"] == "qwen3.6" else str | bool | None
    values = {k: v if isinstance(v, as_python) else json.dumps(v, ensure_ascii=False) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def lay_out(step, context):
    """Returns a turn's text up to the end of its reasoning, and the rest."""
    reasoning, text, calls, raw = (step.get(key, "") for key in ("reasoning", "text", "calls", "raw"))
    if FORMAT == "qwen":
        body = raw or "\n\n".join(filter(None, [text, "\n".join(qwen_call(*call) for call in calls)]))
        if CONFIG["template"] == "qwen3-coder":
            return "assistant\n", body + "<|im_end|>"
        return f"assistant\n<think>\n{reasoning}\n</think>", f"\n\n{body}<|im_end|>"
    if FORMAT == "gemma":
        head = "model\n" if context.endswith("<|turn>") else ""
        if "<|think|>" in context and (reasoning or not head):
            head += f"<|channel>thought\n{reasoning}\n<channel|>"
        written = "".join(f"<|tool_call>call:{name}{gemma_value(values)}<tool_call|>" for name, values in calls)
        return head, (raw or text + written) + ("<|tool_response>" if calls else "<turn|>")
    head = f"assistant<|channel|>analysis<|message|>{reasoning}<|end|>" if reasoning else "assistant"
    opening = "<|start|>assistant" if reasoning else ""
    if raw or not calls:
        return head, opening + (raw or f"<|channel|>final<|message|>{text}") + "<|return|>"
    opening += f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant" if text else ""
    name, arguments = calls[0][0], json.dumps(calls[0][1], ensure_ascii=False)
    return head, f"{opening} to=functions.{name}<|channel|>commentary json<|message|>{arguments}<|call|>"


@functools.lru_cache(maxsize=32)
def plan(context_bytes, is_sound):
    context = decode(np.frombuffer(context_bytes, np.int64))
    step = choose_step(context) if is_sound else {"text": "WRONG CACHE"}
    head, body = (each.replace("{digest}", f"{zlib.crc32(context_bytes):08x}") for each in lay_out(step, context))
    return head, body, np.array(encode(head + body))


def off_script(written, head, body):
    """Returns what to write once the prompt or a constraint has made the turn differ from the planned tokens."""
    _, has_reasoned, since = written.partition(REASONING_END)
    for whole, done in ((head + body, written), (body, since) if has_reasoned else ("", "?")):
        if whole.startswith(done):
            return whole[len(done) :]
    if written.rfind("<parameter=") > written.rfind("</parameter>") and not written.endswith("<parameter="):
        closing = "\n</parameter>"
        done = max(n for n in range(len(closing)) if written.endswith(closing[:n]))
        return closing[done:] if done > 1 or not written.endswith(">\n") else "x"
    return ""


def next_token(ids, is_sound):
    if (start := turn_start(ids)) is None:
        steps, written = directive(decode(ids))
        if not is_sound or not steps:
            return encode(WORDS[zlib.crc32(ids.tobytes()) % len(WORDS)] if is_sound else " WRONG")[0]
        rest = (steps[0].get("raw") or steps[0].get("text", ""))[len(written) :]
    else:
        head, body, planned = plan(ids[:start].tobytes(), is_sound)
        done = len(ids) - start
        if done < len(planned) and np.array_equal(planned[:done], ids[start:]):
            return planned[done]
        rest = off_script(decode(ids[start:]), head, body)
    return encode(rest)[0] if rest else CONFIG["eos_token_id"][0]


@functools.cache
def usual_logits():
    logits = np.zeros(CONFIG["vocab_size"], np.float32)
    logits[tokenizer().get_vocab_size() :] = -10
    closers = [tokens[0] for tokens in map(encode, CLOSERS) if len(tokens) == 1]
    for rank, token in enumerate([*CONFIG["eos_token_id"], *closers]):
        logits[token] = 20 - rank
    return logits


def checksum(ids, start):
    return int((ids * (np.arange(start, start + len(ids)) % 251 + 1)).sum())


class Scripted(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.args = self.config = config
        self.model_type, self.scale = config.model_type, mx.ones(1)

    @property
    def layers(self):
        return [nn.Identity(), nn.Identity()]

    def make_cache(self):
        return [caches.ArraysCache(1), caches.KVCache()]

    def __call__(self, inputs, cache=None, **_):
        recurrent, plain = cache or self.make_cache()
        batch, length = inputs.shape
        rows = mx.contiguous(mx.broadcast_to(inputs[:, None, :, None] * self.scale, (batch, HEADS, length, WIDTH)))
        keys, values = plain.update_and_fetch(rows, rows)
        mx.eval(keys, values)
        held, fed = np.array(keys[:, -1, :, 0]).astype(np.int64), np.array(inputs).astype(np.int64)
        padding = np.array(plain.left_padding) if hasattr(plain, "left_padding") else [0] * batch
        state = np.zeros((batch, 2), np.int64) if recurrent[0] is None else np.array(recurrent[0]).astype(np.int64)
        logits = np.tile(usual_logits(), (batch, 1))
        for row, (count, total) in enumerate(state.tolist()):
            ids = held[row, padding[row] :]
            state[row] = count + length, (total + checksum(fed[row], count)) % MODULUS
            logits[row, next_token(ids, state[row].tolist() == [len(ids), checksum(ids, 0) % MODULUS])] = 50
        recurrent[0] = mx.array(state.astype(np.float32))
        return mx.broadcast_to(mx.array(logits)[:, None], (batch, length, logits.shape[1]))


@dataclass
class ModelArgs:
    model_type: str
    vocab_size: int
    eos_token_id: list
    max_position_embeddings: int

    @classmethod
    def from_dict(cls, config):
        return cls(**{name: config[name] for name in cls.__dataclass_fields__})


ModelConfig, Model = ModelArgs, Scripted

if IS_VLM:
    from mlx_vlm.models.base import InputEmbeddingsFeatures, LanguageModelOutput

    class LanguageModel(Scripted):
        def __call__(self, inputs, cache=None, **_):
            return LanguageModelOutput(logits=super().__call__(inputs, cache))

    class Model(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.config, self.language_model = config, LanguageModel(config)

        def get_input_embeddings(self, input_ids, pixel_values=None, **_):
            return InputEmbeddingsFeatures(inputs_embeds=input_ids[..., None].astype(mx.float32))
