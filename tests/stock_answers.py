"""The stock server's cold, greedy answers, recorded so that the tests need not compute them in every run.

An answer is filed under a digest of all that decides it. After a change to a model, a request or a library, the
stock server is simply asked again. `make stock-answers` records what it says.
"""

import functools
import gzip
import hashlib
import importlib.metadata
import itertools
import json
import platform
from pathlib import Path

_FILE = Path(__file__).parent / "data/stock-answers.json.gz"
_LIBRARIES = ("mlx", "mlx-lm", "transformers", "tokenizers", "jinja2")


@functools.cache
def _installation():
    return [platform.system(), platform.machine(), *map(importlib.metadata.version, _LIBRARIES)]


def _by_content(value):
    """Returns a digest of the files if the value is a path, and otherwise its text."""
    path = Path(str(value))
    if not path.is_absolute():
        return str(value)
    files = [each for each in (path, *path.glob("*")) if each.is_file()]
    return {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in files}


def key_of(model, flags, endpoint, body):
    """Returns the key of mlx_lm.server's answer to a request, or None if more than these decide it."""
    model = model if body["model"] == "default_model" else body["model"]
    is_cold = ("--prompt-cache-size", "0") in itertools.pairwise(map(str, flags))
    is_text = all(isinstance(message["content"], str) for message in body.get("messages", ()))
    names_other_files = body.keys() & {"adapters", "draft_model"} or not Path(model).is_absolute()
    if not (is_cold and is_text) or body["temperature"] or names_other_files:
        return None
    request = body | {"model": _by_content(model), "is_default_model": body["model"] == "default_model"}
    everything = [_installation(), list(map(_by_content, flags)), endpoint, request]
    return hashlib.sha256(json.dumps(everything, sort_keys=True).encode()).hexdigest()[:32]


class StockAnswers:
    def __init__(self, is_recording):
        """While it is recording, every answer comes from the server."""
        self._answers = {} if is_recording else json.loads(gzip.decompress(_FILE.read_bytes()))

    def get(self, key, ask):
        """Returns the answer under that key. If there is none yet, `ask` gets it from the server."""
        if key not in self._answers:
            answer = ask()
            self._answers[key] = answer._replace(logprobs=[round(each, 6) for each in answer.logprobs])
        return self._answers[key]

    def save(self):
        _FILE.write_bytes(gzip.compress(json.dumps(self._answers, sort_keys=True).encode(), mtime=0))
