"""A private file of AWS_* variables. A service has no shell to inherit them from, and its own file is not private."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from kvstore.wire.errors import InvalidInput

_NAME = re.compile(r"AWS_[A-Z0-9_]+")


def among(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns those of the variables that are named AWS_* and not empty."""
    return {name: value for name, value in variables.items() if _NAME.fullmatch(name) and value}


def read(path: Path) -> dict[str, str]:
    """Returns the variables in a file, and raises InvalidInput if it is malformed or not private.

    No error quotes the file.
    """
    try:
        mode = path.stat().st_mode
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"cannot read the credentials in {path}: {error.strerror}") from None
    except ValueError:
        table = None
    if mode & 0o077:
        raise InvalidInput(f"others can open the credentials in {path}; run `chmod 600` on it")
    if table is None or not all(_NAME.fullmatch(name) and isinstance(value, str) for name, value in table.items()):
        raise InvalidInput(f'each line of {path} must look like: AWS_REGION = "us-east-1"')
    return table


def write(path: Path, variables: Mapping[str, str]) -> None:
    """Replaces the file atomically with one that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        file.writelines(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in variables.items())
    draft.replace(path)
