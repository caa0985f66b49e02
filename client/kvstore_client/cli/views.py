"""The tables that the reporting commands print."""

import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvstore.wire.errors import Unavailable
from kvstore.wire.text import format_size, printable
from kvstore_client.client import Client

_GAUGE_CELLS = 24


def console() -> Console:
    # Names come from clients: nothing in them is markup.
    return Console(markup=False, emoji=False, highlight=False)


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _ago(moment: float) -> str:
    return f"{_span(time.time() - moment)} ago"


def _table(*columns: str, numbers: range) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, column in enumerate(columns):
        numeric = index in numbers
        table.add_column(column, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    return table


def _fill(tier: dict[str, Any]) -> Text:
    if not tier["budget_bytes"]:
        return Text("off", "dim")
    cells = min(round(_GAUGE_CELLS * tier["used_bytes"] / tier["budget_bytes"]), _GAUGE_CELLS)
    amount = f"  {format_size(tier['used_bytes'])} of {format_size(tier['budget_bytes'])}"
    gauge = Text.assemble(("█" * cells, "green"), ("░" * (_GAUGE_CELLS - cells), "dim"))
    return gauge + Text(f"{amount}, {tier['evictions']:,} evictions")


def stats(facts: dict[str, Any]) -> RenderableType:
    tiers = {name: facts[name] for name in ("ram", "ssd", "shared") if facts[name]}
    served, asked = sum(tier["tokens_served"] for tier in tiers.values()), facts["tokens_asked"]
    size = {name: format_size(value) for name, value in facts.items() if "bytes" in name}
    rows: list[tuple[str, str | Text]] = [("RAM", _fill(facts["ram"])), ("SSD", _fill(facts["ssd"]))]
    if shared := facts["shared"]:
        moved = f"{format_size(shared['bytes_uploaded'])} up, {format_size(shared['bytes_downloaded'])} down"
        queue = f"{shared['pending_uploads']} waiting, {shared['errors']} errors"
        rows.append(("Shared", f"{printable(shared['url'])}: {moved}, {queue}"))
    by_reason = sorted(facts["misses"].items(), key=lambda item: -item[1])
    rows += [
        ("Hit rate", f"{served / max(asked, 1):.1%}: {served:,} of {asked:,} tokens asked, in {facts['gets']:,} gets"),
        ("Served from", ", ".join(f"{name} {tier['tokens_served']:,}" for name, tier in tiers.items())),
        (
            "Restore",
            f"p50 {facts['restore_p50_seconds'] * 1e3:.1f} ms, p99 {facts['restore_p99_seconds'] * 1e3:.1f} ms",
        ),
        ("Misses", ", ".join(f"{kind.replace('_', ' ')} {count:,}" for kind, count in by_reason) or "none"),
        ("Written", f"{size['bytes_written']}; {size['bytes_written_today']} today; {size['unwritten_bytes']} queued"),
        ("Saved", f"{size['bytes_saved_by_dedup']} by dedup, {size['bytes_saved_by_compression']} by compression"),
        ("Up", _span(facts["uptime_seconds"])),
    ]
    if facts["pinned_bytes"]:
        rows.append(("Pinned", size["pinned_bytes"]))
    if facts["damaged"]:
        rows.append(("Damage", Text(f"found {facts['damaged']:,} times; see the daemon's log", "red")))
    rows += [("Problem", Text(f"{n}: {printable(t['problem'])}", "red")) for n, t in tiers.items() if t["problem"]]
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    for row in rows:
        grid.add_row(*row)
    return Group(grid, "", models(facts["models"]))


def models(rows: list[dict[str, Any]]) -> RenderableType:
    table = _table("Model", "Id", "Size", "Tokens", "Hits", "Last used", numbers=range(1, 6))
    for row in rows:
        numbers = format_size(row["bytes"]), f"{row['tokens']:,}", f"{row['hits']:,}"
        table.add_row(printable(row["name"]), row["id"], *numbers, _ago(row["last_used"]))
    return table if rows else "Nothing is stored yet."


def prompts(facts: dict[str, Any]) -> RenderableType:
    table = _table("Prompt", "Tokens", "Blocks", "Last used", "Notes", numbers=range(1, 4))
    for row in facts["prompts"]:
        notes = " ".join(filter(None, ["pinned" * row["pinned"], printable(row["settings"])]))
        table.add_row(row["id"], f"{row['tokens']:,}", format_size(row["bytes"]), _ago(row["last_used"]), notes)
    hidden = facts["total"] - len(facts["prompts"])
    return Group(table, f"and {hidden:,} older") if hidden else table


def misses(rows: list[dict[str, Any]]) -> RenderableType:
    lines: list[Text] = []
    for row in rows:
        counts = f"{row['restored']:,} of {row['asked']:,} tokens"
        lines += [
            Text(f"{_ago(row['time'])}  {printable(row['model'])}  {counts}", "bold"),
            Text(f"  {printable(row['text'])}"),
            Text(f"  {row['advice']}", "dim"),
        ]
    return Group(*lines) if rows else "No misses since the daemon started."


def watch(client: Client) -> None:
    with Live(console=console(), auto_refresh=False) as live:
        while True:
            try:
                live.update(stats(client.stats()), refresh=True)
            except Unavailable as error:
                live.update(Text(f"{error}; waiting for it", "red"), refresh=True)
            time.sleep(1)
