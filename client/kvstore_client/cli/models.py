"""The commands that load a model: warm, import and export."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore_client.cli import prompts
from kvstore_client.cli.common import DURATION, connect, json_option, progress_bar, report
from kvstore_client.cli.prompts import GivenPrompt

if TYPE_CHECKING:
    from kvstore_client.client import Client
    from kvstore_client.store import ModelStore


def load_model(model: str, adapter_path: str | None = None) -> tuple[Any, Any]:
    from mlx_lm import load

    try:
        loaded = load(os.path.expanduser(model), adapter_path=adapter_path)
    except Exception as error:  # The hub, the file system and the model's own code each have their own errors.
        raise InvalidInput(f"cannot load the model {model}: {str(error).strip().splitlines()[0]}") from error
    return loaded[0], loaded[1]


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_model_options = _options(
    click.option("--model", required=True, help="A folder, or a Hugging Face repository."),
    click.option("--adapter-path", metavar="PATH"),
    click.option("--salt", help="The tenant's cache_salt."),
    click.option("--kv-bits", type=int, help="These settings must be those of the workers that will use it."),
    click.option("--kv-group-size", type=int, default=64),
    click.option("--quantized-kv-start", type=int),
    click.option("--max-kv-size", type=int),
    click.option("--draft-model"),
    *prompts.OPTIONS,
    json_option,
)


def _open(
    model: str, adapter_path: str | None, draft_model: str | None, **settings: Any
) -> tuple["Client", "ModelStore", Any]:
    client = connect()
    loaded, tokenizer = load_model(model, adapter_path)
    draft = load_model(draft_model)[0] if draft_model else None
    name = " + ".join(filter(None, (model, adapter_path)))
    return client, client.for_model(loaded, name=name, draft_model=draft, **settings), tokenizer


@click.command()
@click.option("--pin", "pin_seconds", type=DURATION, help="Also pin it for this long, such as 7d.")
@_model_options
def warm(pin_seconds: int | None, as_json: bool, **options: Any) -> None:
    """Compute and store a system prompt, or a chat, ahead of time."""
    given = GivenPrompt.take_from(options)
    client, store, tokenizer = _open(**options)
    (tokens,) = dataclasses.replace(given, role=given.role or "system").readings(tokenizer)
    reused = store.lookup(tokens).longest
    with progress_bar("Computing") as advance:
        saved = store.prefill(tokens, prompt_progress_callback=advance)
    if saved.problem:
        raise KVStoreError(f"only {saved.length:,} of {len(tokens):,} tokens were stored: {saved.problem}")
    if pin_seconds:
        store.pin(tokens, expires=pin_seconds)
    client.flush()
    facts = {"tokens": len(tokens), "reused": reused, "sent_bytes": saved.sent_bytes}
    report(as_json, facts, f"Stored {len(tokens):,} tokens, of which {reused:,} were there already.")


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--trust", is_flag=True, help="Take a file that cannot be checked against the model.")
@_model_options
def import_(file: Path, trust: bool, as_json: bool, **options: Any) -> None:
    """Store a prompt-cache .safetensors file of mlx-lm's or mlx-ruby-lm's."""
    given = GivenPrompt.take_from(options)
    client, store, tokenizer = _open(**options)
    from kvstore_client.tensors.files import CacheFile

    # Of two readings, the one that the file is for. If that cannot be told, it is mlx_lm.cache_prompt's.
    *others, tokens = given.readings(tokenizer)
    if others and not (found := CacheFile(file)).is_for(tokens) and found.is_for(others[0]):
        tokens = others[0]
    saved = store.import_file(file, tokens, trust=trust)
    if saved.problem:
        raise KVStoreError(f"only {saved.length:,} tokens were stored: {saved.problem}")
    client.flush()
    report(as_json, {"tokens": saved.length, "sent_bytes": saved.sent_bytes}, f"Imported {saved.length:,} tokens.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_model_options
def export(file: Path, as_json: bool, **options: Any) -> None:
    """Write a stored prompt as an mlx-lm prompt-cache file."""
    given = GivenPrompt.take_from(options)
    if file.exists():
        raise InvalidInput(f"{file} exists; remove it or choose another name")
    _, store, tokenizer = _open(**options)
    # Of two readings, the one of which less is missing.
    tokens = min(reversed(given.readings(tokenizer)), key=lambda each: len(each) - store.lookup(each).longest)
    # mlx_lm.generate --prompt-cache-file reads these two.
    hit = store.export_file(file, tokens, {"model": options["model"], "tokenizer_config": "{}"})
    if not hit:
        raise KVStoreError(f"nothing to export: {hit.reason}")
    total = hit.length + len(hit.rest)
    report(as_json, {"tokens": hit.length, "asked": total}, f"Exported {hit.length:,} of {total:,} tokens to {file}.")


COMMANDS = (warm, import_, export)
