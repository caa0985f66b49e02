"""save and load: stored prompts to a file and back. Neither needs the model."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore.wire.limits import CHUNK_BYTES
from kvstore.wire.text import format_size
from kvstore_client.cli.common import connect, json_option, messages, progress_bar, prompt_id_option, report


@click.command()
@click.argument("model")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@prompt_id_option
@json_option
def save(model: str, file: Path, prompt: str | None, as_json: bool) -> None:
    """Write what a MODEL has stored to a FILE, for `load` on another machine."""
    if "" in (model, prompt):
        raise click.UsageError("give a MODEL, with or without --prompt")
    if os.path.lexists(file):
        raise InvalidInput(f"{file} exists; remove it or choose another name")
    pieces = connect().link.save(messages().Target(name=model, prompt=prompt))
    piece = next(pieces)  # A mistyped name is refused before anything is drawn or made.
    try:
        # It is private, since it holds the prompts, and gets its name only when it is whole.
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".kvstore-") as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)
            with draft.open("wb") as output, progress_bar("Saving") as advance:
                output.write(piece.data)
                for piece in pieces:
                    output.write(piece.data)
                    advance(piece.done_bytes, piece.total_bytes)
                advance(1, 1)
                output.flush()
                os.fsync(output.fileno())
            draft.rename(file)
    except OSError as error:
        raise InvalidInput(f"cannot write {file}: {error.strerror}") from None
    size = file.stat().st_size
    if piece.left_out:
        raise KVStoreError(f"saved {file}, but without {piece.left_out:,} records that were damaged or evicted")
    report(as_json, {"bytes": size}, f"Saved {format_size(size)} to {file}.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def load(file: Path, as_json: bool) -> None:
    """Store the prompts in a FILE from `save`."""
    pb, client, size = messages(), connect(), file.stat().st_size
    with file.open("rb") as source, progress_bar("Loading") as advance:

        def pieces() -> Iterator[object]:
            done_bytes = 0
            for data in iter(functools.partial(source.read, CHUNK_BYTES), b""):
                advance(done_bytes := done_bytes + len(data), size)
                yield pb.FilePiece(data=data)

        done = client.link.load(pieces())
    sizes = f"{format_size(done.new_bytes)}, besides {format_size(done.known_bytes)} that the store had"
    if done.problem:
        raise KVStoreError(f"{done.problem}. What came before that is sound, and was loaded: {sizes}.")
    # Without an SSD tier nothing can be durable, which is the owner's choice.
    if client.link.stats().ssd.budget_bytes and (problem := client.link.flush().problem):
        raise KVStoreError(f"loaded {sizes}, but not all is durable: {problem}")
    facts = {"models": list(done.models), "new_bytes": done.new_bytes, "known_bytes": done.known_bytes}
    report(as_json, facts, f"Loaded {', '.join(done.models) or 'an empty file'}: {sizes}.")


COMMANDS = (save, load)
