"""The `model_file` of the day's model: the tests' scripted one, with a script, a speed and a record of its steps.

It runs only as a copy in a model's folder, beside scripted_model.py and `day.json`.
"""

import importlib.util
import itertools
import json
import re
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent
DAY = json.loads((FOLDER / "day.json").read_text())

_spec = importlib.util.spec_from_file_location("scripted_model", FOLDER / "scripted_model.py")
scripted = sys.modules["scripted_model"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(scripted)


def asks_for_summary(text):
    """Returns whether this is an agent's request to compact: one without tools, or one whose last words say so."""
    last_words = text.rpartition("<|im_start|>assistant")[2]
    is_ours = DAY["summary_mark"] in last_words or any(message in last_words for message in DAY["replies"])
    return "<tools>" not in text or (not is_ours and last_words.count("summary") >= 3)


def choose_step(text):
    """Returns the next reply to the last message that the script knows."""
    # A sub-agent's task also stands in its parent's call.
    heard = re.sub(r"<tool_call>.*?</tool_call>", lambda call: " " * len(call[0]), text, flags=re.DOTALL)
    at, message = max((heard.rfind(message), message) for message in DAY["replies"])
    if asks_for_summary(text):
        return DAY["summary"]
    if at < 0:
        return {"text": "That is all."}
    steps, since = DAY["replies"][message], text[at:]
    calls_so_far = itertools.accumulate(len(step["calls"]) for step in steps[:-1])
    num_done = sum(count <= since.count(scripted.RESULT) for count in calls_so_far)
    step = json.dumps(steps[-1 if DAY["summary_mark"] in since else num_done])
    agent_ids = re.findall(r'"agent_id": ?"([\w-]+)"', since)
    return json.loads(step.replace("{agent_id}", agent_ids[-1]) if agent_ids else step)


def timed_call(self, inputs, cache=None, *, untimed=scripted.Scripted.__call__, **_):
    started = time.time()
    logits = untimed(self, inputs, cache)
    batch, length = inputs.shape
    num_tokens = batch * length if length > 1 else 0  # A step of one token decodes.
    if DAY["speed"]:
        time.sleep(max(0, started + num_tokens / DAY["speed"] - time.time()))
    with open(DAY["steps_file"], "a") as file:
        file.write(f"{started} {time.time()} {num_tokens}\n")
    return logits


scripted.choose_step, scripted.Scripted.__call__ = choose_step, timed_call
Model, ModelArgs, ModelConfig = scripted.Model, scripted.ModelArgs, scripted.ModelConfig
if scripted.IS_VLM:
    LanguageModel = scripted.LanguageModel
