"""The commands that load a model: warm, import and export."""

import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size
from kvstore_client.cli.common import DURATION, connect, json_option, progress_bar, report

if TYPE_CHECKING:
    from kvstore_client.client import Client
    from kvstore_client.store import ModelStore

_MAX_PROMPT_BYTES = 64 * MIB
_FILE = click.Path(dir_okay=False, allow_dash=True)


def load_model(model: str, adapter_path: str | None = None) -> tuple[Any, Any]:
    from mlx_lm import load

    try:
        loaded = load(os.path.expanduser(model), adapter_path=adapter_path)
    except Exception as error:  # The hub, the file system and the model's own code each have their own errors.
        raise InvalidInput(f"cannot load the model {model}: {str(error).strip().splitlines()[0]}") from error
    return loaded[0], loaded[1]


def _read_text(path: str) -> str:
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text: str = file.read(_MAX_PROMPT_BYTES + 1)
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8")
    if not text.strip() or len(text) > _MAX_PROMPT_BYTES:
        raise InvalidInput(f"{path} is empty, or longer than {format_size(_MAX_PROMPT_BYTES)}")
    return text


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
    click.option("--raw", is_flag=True, help="Tokenize the prompt as it is, without the chat template."),
    json_option,
)
_prompt_options = _options(
    click.option("--prompt", help="The prompt, as given to mlx_lm.cache_prompt."),
    click.option("--prompt-file", type=_FILE, help="A file that holds it."),
    click.option("--tokens-file", type=_FILE, help="Or its token ids, as a JSON list."),
)


def _open(
    model: str, adapter_path: str | None, draft_model: str | None, **settings: Any
) -> tuple["Client", "ModelStore", Any]:
    client = connect()
    loaded, tokenizer = load_model(model, adapter_path)
    draft = load_model(draft_model)[0] if draft_model else None
    name = " + ".join(filter(None, (model, adapter_path)))
    return client, client.for_model(loaded, name=name, draft_model=draft, **settings), tokenizer


def _system_tokens(tokenizer: Any, text: str) -> list[int]:
    """What every chat with this system prompt begins with, whether or not it ends in the file's last newline."""
    try:
        forms = [
            tokenizer.apply_chat_template(
                [{"role": "system", "content": text.rstrip() + ending}, {"role": "user", "content": question}],
                add_generation_prompt=True,
            )
            for ending, question in (("", "A"), ("\n", "1"), (" ", "?"))
        ]
    except Exception as error:  # Templates raise what they like.
        raise InvalidInput(f"the model's chat template takes no system prompt ({error}); try --raw") from error
    return [same[0] for same in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*forms, strict=False))]


@click.command()
@click.option("--prompt-file", required=True, type=_FILE, help="The system prompt, exactly as clients will send it.")
@click.option("--pin", "pin_seconds", type=DURATION, help="Also pin it for this long, such as 7d.")
@_model_options
def warm(prompt_file: str, pin_seconds: int | None, raw: bool, as_json: bool, **model: Any) -> None:
    """Compute and store a system prompt ahead of time."""
    text = _read_text(prompt_file)
    client, store, tokenizer = _open(**model)
    from kvstore_client.generation.stream import encode

    chat = tokenizer.has_chat_template and not raw
    tokens = encode(tokenizer, _system_tokens(tokenizer, text) if chat else text)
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


def _given_prompt(prompt: str | None, prompt_file: str | None, tokens_file: str | None) -> Any:
    if [prompt, prompt_file, tokens_file].count(None) != 2:
        raise click.UsageError("give one of --prompt, --prompt-file and --tokens-file")
    if tokens_file is None:
        return prompt if prompt_file is None else _read_text(prompt_file)
    try:
        tokens = json.loads(_read_text(tokens_file))
    except (json.JSONDecodeError, RecursionError):
        tokens = None
    if not isinstance(tokens, list):
        raise InvalidInput(f"{tokens_file} must hold a JSON list of token ids, such as [1, 15, 7]")
    return tokens


def _tokenized(tokenizer: Any, prompt: Any, raw: bool) -> Any:
    """As mlx_lm.cache_prompt does it."""
    if not isinstance(prompt, str):
        return prompt
    if raw or not tokenizer.has_chat_template:
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=False, continue_final_message=True)


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_prompt_options
@_model_options
def import_(
    file: Path,
    prompt: str | None,
    prompt_file: str | None,
    tokens_file: str | None,
    raw: bool,
    as_json: bool,
    **model: Any,
) -> None:
    """Store one of mlx-lm's prompt-cache .safetensors files."""
    given = _given_prompt(prompt, prompt_file, tokens_file)
    client, store, tokenizer = _open(**model)
    saved = store.import_file(file, _tokenized(tokenizer, given, raw))
    if saved.problem:
        raise KVStoreError(f"only {saved.length:,} tokens were stored: {saved.problem}")
    client.flush()
    report(as_json, {"tokens": saved.length, "sent_bytes": saved.sent_bytes}, f"Imported {saved.length:,} tokens.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_prompt_options
@_model_options
def export(
    file: Path,
    prompt: str | None,
    prompt_file: str | None,
    tokens_file: str | None,
    raw: bool,
    as_json: bool,
    **model: Any,
) -> None:
    """Write a stored prompt as an mlx-lm prompt-cache file."""
    given = _given_prompt(prompt, prompt_file, tokens_file)
    if file.exists():
        raise InvalidInput(f"{file} exists; remove it or choose another name")
    _, store, tokenizer = _open(**model)
    # mlx_lm.generate --prompt-cache-file reads these two.
    metadata = {"model": model["model"], "tokenizer_config": "{}"}
    hit = store.export_file(file, _tokenized(tokenizer, given, raw), metadata)
    if not hit:
        raise KVStoreError(f"nothing to export: {hit.reason}")
    total = hit.length + len(hit.rest)
    report(as_json, {"tokens": hit.length, "asked": total}, f"Exported {hit.length:,} of {total:,} tokens to {file}.")


COMMANDS = (warm, import_, export)
