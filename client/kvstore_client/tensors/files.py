"""mlx-lm's prompt-cache files."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput
from kvstore_client.tokens import Tokens


def _stamp(ids: Tokens) -> dict[str, str]:
    return {"kvstore_length": str(len(ids)), "kvstore_tokens": hashlib.sha256(ids.tobytes()).hexdigest()}


def read(path: str | os.PathLike[str], ids: Tokens) -> list[Any]:
    try:
        cache, metadata = lm.load_prompt_cache(os.path.expanduser(path), return_metadata=True)
        mx.eval([layer.state for layer in cache])
    except Exception as error:  # What the loader raises depends on where the file is wrong.
        raise InvalidInput(f"{path} is not a whole prompt-cache file of this mlx-lm: {error}") from error
    if "kvstore_length" in metadata:
        if metadata["kvstore_length"] != str(len(ids)):
            raise InvalidInput(f"{path} holds {metadata['kvstore_length']} tokens, and {len(ids)} were given")
        if not _stamp(ids).items() <= metadata.items():
            raise InvalidInput(f"{path} was exported for other tokens")
    return list(cache)


def write(path: str | os.PathLike[str], ids: Tokens, cache: list[Any], metadata: dict[str, str]) -> None:
    target = Path(path).expanduser()
    if target.suffix != ".safetensors":
        raise InvalidInput(f"{path} must end in .safetensors, or mlx-lm cannot load it")
    if foreign := [type(layer).__name__ for layer in cache if type(layer).__module__ != lm.__name__]:
        raise InvalidInput(f"mlx-lm's files cannot hold a {foreign[0]}")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            lm.save_prompt_cache(str(draft), cache, metadata | _stamp(ids))
            draft.chmod(0o600)
            draft.replace(target)
    except (OSError, RuntimeError) as error:
        raise InvalidInput(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error
