"""A model that reasons and calls tools as it is told to, in the format of a real template.

    folder = scripted.save(tmp_path / "model", "qwen3.6")  # Any of TEMPLATES. Serve it with --trust-remote-code.

Tell it what to write with a directive anywhere in the user's message:

    "Weather? " + scripted.say("It is sunny.", reasoning="Let me see.")
    scripted.say("Looking.", calls=[("get_weather", {"city": "Paris"})])
    scripted.say(raw="<tool_call>not a call</tool_call>")  # As it is, in place of the text and calls.
    scripted.script(scripted.step(calls=[("ls", {})]), scripted.step("Two files."))  # A step for each round of results.

A directive holds until the model has answered without a call. Once its steps are used up, the model answers
"Done: DIGEST". With no directive it reasons, runs `echo` if the prompt offers a coding agent's shell tool, and answers
so after the result. A completion writes the text of the directive that its prompt ends with, or else words without end.

- DIGEST is eight hex digits that depend on every token before the turn. "{digest}" in a step stands for it. The model
  reads those tokens from its keys, and writes "WRONG CACHE" if its recurrent state is not that of the same tokens.
- It reasons only if the prompt lets it: never as qwen3-coder, and always as gpt-oss, if the step has reasoning.
- gpt-oss makes only a step's first call. Gemma writes arguments in the order of their names.
- Under a constraint that forbids its script, it writes the shortest thing that is allowed.
- The server holds a call back until its arguments have 32 characters, so only longer ones come in pieces.
- It takes no images and no --kv-bits, and with its recurrent layer it is never given drafts.
"""

import json
import shutil
from pathlib import Path

import mlx.core as mx

import templates

TEMPLATES = templates.NAMES


def step(text="", reasoning=None, calls=(), raw=None):
    """Returns one turn of a script. Each call is a name and its arguments."""
    fields = {"text": text, "reasoning": reasoning, "calls": list(calls), "raw": raw}
    return {name: value for name, value in fields.items() if value}


def script(*steps):
    """Returns the directive for some turns. It holds none of a template's marks, whatever the turns do."""
    return "SCRIPT" + json.dumps(steps).replace("<", "\\u003c")


def say(text="", reasoning=None, calls=(), raw=None):
    """Returns the directive for one turn."""
    return script(step(text, reasoning, calls, raw))


def save(folder, template, engine="mlx-lm", **config):
    """Writes a model folder for an engine, and returns it. `config` adds to its config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    size, ends = templates.save_tokenizer(folder, template)
    settings = {
        "model_type": "llama",
        "model_file": "scripted_model.py",
        "engine": engine,
        "template": template,
        "format": templates.FAMILIES[template].format,
        "vocab_size": size + -size % 64,  # Real models' logits are wider than their vocabularies too.
        "eos_token_id": ends,
        "max_position_embeddings": 262144,
    }
    (folder / "config.json").write_text(json.dumps(settings | config))
    weights = {"language_model.scale" if engine == "mlx-vlm" else "scale": mx.ones(1)}
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    shutil.copy(Path(__file__).with_name("scripted_model.py"), folder)
    return folder
