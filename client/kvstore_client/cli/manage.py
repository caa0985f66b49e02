"""The commands that change the store."""

import dataclasses
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from kvstore.wire.errors import KVStoreError
from kvstore.wire.text import format_size, printable
from kvstore_client.cli.common import (
    DURATION,
    SIZE,
    connect,
    json_option,
    messages,
    progress_bar,
    prompt_id_option,
    report,
)


def _facts(message: Any) -> dict[str, Any]:
    from kvstore_client.client import as_dict

    return as_dict(message)


@click.command()
@click.argument("model", required=False)
@prompt_id_option
@click.option("--older-than", type=DURATION, help="Only what has not been used for this long, such as 7d.")
@click.option("--salt", help="Only what was stored under this tenant or cache_salt.")
@click.option("--ram-only", is_flag=True, help="Free the RAM, and keep the copies on SSD.")
@click.option("--all", "everything", is_flag=True, help="Every model.")
@click.option("--shared", is_flag=True, help="Delete from the shared tier too, for everyone who uses it.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before evicting everything.")
@json_option
def evict(
    model: str | None,
    prompt: str | None,
    older_than: int | None,
    salt: str | None,
    ram_only: bool,
    everything: bool,
    shared: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove a MODEL, a conversation, a tenant, what is old, or everything."""
    if (model is not None and everything) or (prompt is not None and model is None) or "" in (model, prompt):
        raise click.UsageError("give a MODEL, with or without --prompt; or --all")
    if salt is not None and (prompt or not salt):
        raise click.UsageError("--salt takes text that is not empty, and goes without --prompt")
    if model is None and not (everything or salt or older_than or ram_only):
        raise click.UsageError("say what to evict: a MODEL, --salt, --older-than, --ram-only or --all")
    if older_than == 0:
        raise click.UsageError("--older-than must be a second or more")
    pb, client = messages(), connect()
    if everything and not (yes or dry_run or salt or older_than or ram_only):
        where = ", here and in the shared tier" if shared else ""
        click.confirm(f"Evict every stored prompt{where}?", abort=True, err=True)
    request = pb.EvictRequest(idle_seconds=older_than, ram_only=ram_only, shared=shared)
    if salt:
        request.tenant.CopyFrom(pb.EvictRequest.Tenant(salt=salt, name=model))
    elif model:
        request.target.CopyFrom(pb.Target(name=model, prompt=prompt))
    else:
        request.everything = True
    done = client.link.preview_evict(request) if dry_run else client.link.evict(request)
    amount = f"{done.records:,} records, {format_size(done.bytes)}{', from RAM' if ram_only else ''}"
    sentence = f"Would evict {amount}." if dry_run else f"Evicted {amount}."
    if salt and not (done.records or done.shared_objects or done.unmatched or older_than or ram_only):
        subject = f"Nothing of {model}" if model else "Nothing"
        sentence = f"{subject} is stored here under that salt."
    if done.HasField("shared_objects"):
        sentence += f" Deleted {done.shared_objects:,} objects from the shared tier."
    elif shared and dry_run:
        sentence += " It would go from the shared tier too, which is not counted here."
    elif done.has_shared_tier and not shared:
        sentence += " This machine only: the shared tier was left alone (see --shared)."
    report(as_json, _facts(done), sentence)
    if done.unmatched:
        raise KVStoreError(
            f"the salts of {', '.join(done.unmatched)} cannot be told apart until a worker of this daemon opens "
            "that model; do that and repeat this, or evict the whole model"
        )
    if done.unlabelled:
        raise KVStoreError(
            f"an earlier release stored salted prompts of {', '.join(done.unlabelled)} without their tenant. "
            "If this tenant sent a cache_salt too, those remain: give --salt $'TENANT\\nSALT' for each, "
            "or evict the whole model"
        )


def _pin(model: str, prompt: str | None, seconds: int, as_json: bool) -> None:
    pb = messages()
    done = connect().link.pin(pb.PinRequest(target=pb.Target(name=model, prompt=prompt), seconds=seconds))
    until, size = time.strftime("%Y-%m-%d %H:%M", time.localtime(done.until)), format_size(done.bytes)
    if not seconds:
        sentence = f"Released {size}." if done.bytes else "Nothing was pinned for that alone."
    elif not done.bytes:
        raise KVStoreError("nothing of that can be restored any more, so nothing was pinned")
    elif prompt:
        sentence = (
            f"Pinned the conversation as far as it has got: {done.tokens:,} tokens, {size}, until {until}. "
            "Pin it again to take in later turns."
        )
    else:
        sentence = f"Pinned what the model has stored now: {size}, until {until}."
    report(as_json, _facts(done), sentence)


@click.command()
@click.argument("model")
@prompt_id_option
@click.option("--for", "--expires", "seconds", type=DURATION, default="1d", help="How long. Default: 1d.")
@json_option
def pin(model: str, prompt: str | None, seconds: int, as_json: bool) -> None:
    """Keep a MODEL or one conversation, as far as it has got, from eviction, for a while."""
    if not seconds:
        raise click.UsageError("--for must be a second or more")
    _pin(model, prompt, seconds, as_json)


@click.command()
@click.argument("model")
@prompt_id_option
@json_option
def unpin(model: str, prompt: str | None, as_json: bool) -> None:
    """Release the pins of a MODEL, or of one of its conversations."""
    _pin(model, prompt, 0, as_json)


@click.command()
@click.argument("model", required=False)
@click.argument("size", required=False)
@json_option
def quota(model: str | None, size: str | None, as_json: bool) -> None:
    """Cap what a MODEL stores at SIZE, such as 20G; `none` lifts the cap. Alone, list the caps."""
    if model == "" or (model is None) != (size is None):
        raise click.UsageError("give a MODEL and a SIZE, such as 20G or none; or neither, to list the quotas")
    num_bytes = 0
    if size is not None and size.strip().lower() != "none":
        num_bytes = SIZE.convert(size, None, None)
        if not num_bytes:
            raise click.UsageError("a quota of 0 is ambiguous: `none` lifts the cap, and `evict` empties the model")
    done = connect().link.quota(messages().QuotaRequest(name=model, bytes=num_bytes))
    lines = [
        f"{each.name} ({each.id}): {format_size(each.used_bytes)} of {format_size(each.bytes)}" for each in done.quotas
    ]
    if as_json:
        report(as_json, _facts(done), "")
    else:
        click.echo("\n".join(map(printable, lines)) or "No model has a quota.")


@click.command()
@json_option
def flush(as_json: bool) -> None:
    """Wait until all that was put is durable."""
    if problem := connect().link.flush().problem:
        raise KVStoreError(f"not all is durable: {problem}")
    report(as_json, {"durable": True}, "All that was put is durable.")


@click.command()
@click.option("--budget", type=SIZE, help="RAM, such as 16G.")
@click.option("--disk-budget", type=SIZE, help="SSD space. 0 empties the SSD tier.")
@json_option
def resize(budget: int | None, disk_budget: int | None, as_json: bool) -> None:
    """Change the budgets until the daemon stops."""
    if budget is None and disk_budget is None:
        raise click.UsageError("give --budget, --disk-budget or both")
    done = connect().link.resize(messages().ResizeRequest(budget_bytes=budget, disk_budget_bytes=disk_budget))
    sizes = format_size(done.budget_bytes), format_size(done.disk_budget_bytes)
    report(as_json, _facts(done), f"The budgets are {sizes[0]} of RAM and {sizes[1]} of SSD.")


def _follow(steps: Iterable[Any]) -> list[str]:
    with progress_bar("Checking") as advance:
        for step in steps:
            advance(step.checked_bytes + step.done, step.total_bytes + 1)
        return list(step.problems)


@click.command()
@click.option("--dir", "directory", type=click.Path(path_type=Path), help="Check a store whose daemon is stopped.")
@json_option
def check(directory: Path | None, as_json: bool) -> None:
    """Read the whole store, and repair what is wrong."""
    if directory:
        from kvstore.admin.checking import check_directory

        problems = _follow(check_directory(directory.expanduser()))
    else:
        problems = _follow(connect().link.check())
    for problem in () if as_json else problems:
        click.echo(printable(problem))
    sentence = "Repaired. What was damaged will be computed again." if problems else "The store is sound."
    report(as_json, {"problems": problems}, sentence)


@click.command()
@click.argument("url")
@click.option("--older-than", type=DURATION, help="Delete what has not been added to for this long, such as 30d.")
@click.option("--max-size", type=SIZE, help="Delete the oldest until this much is left.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def trim(url: str, older_than: int | None, max_size: int | None, dry_run: bool, as_json: bool) -> None:
    """Trim the shared tier at URL, s3://bucket/prefix. Needs the AWS_* variables, and no daemon."""
    if older_than is None and max_size is None:
        raise click.UsageError("give --older-than, --max-size or both")
    from kvstore.shared import trim as trimming
    from kvstore.shared.bucket import Bucket

    done = trimming.trim(Bucket(url), None if older_than is None else time.time() - older_than, max_size, dry_run)
    report(
        as_json,
        dataclasses.asdict(done),
        f"{'Would delete' if dry_run else 'Deleted'} {done.objects:,} objects, {format_size(done.bytes)}, "
        f"leaving {done.kept_objects:,} objects, {format_size(done.kept_bytes)}.",
    )


COMMANDS = (evict, pin, unpin, quota, flush, resize, check, trim)
