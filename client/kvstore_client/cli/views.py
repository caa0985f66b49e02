"""The tables that the reporting commands print."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvstore.wire.errors import Unavailable
from kvstore.wire.text import format_size, printable
from kvstore_client.client import Client
from kvstore_client.insight.status import about_shared_key, problems_in

_GAUGE_CELLS = 16
_NO_TOKENIZER = "These are token ids. For the text, give --tokenizer with the model's folder or name."


def console() -> Console:
    """Returns a console that prints text literally, without markup, emoji or highlighting."""
    # Names come from clients: nothing in them is markup.
    return Console(markup=False, emoji=False, highlight=False)


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes = int(seconds // 60)
    return f"{minutes} min {seconds % 60 // 1:.0f} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def _rate(savings: dict[str, Any]) -> str:
    return f"{savings['tokens_reused'] / savings['tokens_asked']:.1%}" if savings["tokens_asked"] else "-"


def _reuse(savings: dict[str, Any]) -> str:
    return f"{_rate(savings)}, {savings['tokens_reused']:,} of {savings['tokens_asked']:,} tokens"


def _grid(rows: Sequence[tuple[str, RenderableType]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def _ago(moment: float) -> str:
    return f"{_span(time.time() - moment)} ago"


def _fill(tier: dict[str, Any]) -> Text:
    if not tier["budget_bytes"]:
        return Text("off", "dim")
    cells = min(round(_GAUGE_CELLS * tier["used_bytes"] / tier["budget_bytes"]), _GAUGE_CELLS)
    amount = f"  {format_size(tier['used_bytes'])} of {format_size(tier['budget_bytes'])}"
    gauge = Text.assemble(("█" * cells, "green"), ("░" * (_GAUGE_CELLS - cells), "dim"))
    return gauge + Text(f"{amount}, {tier['evictions']:,} evictions")


def _tiers(facts: dict[str, Any]) -> list[tuple[str, RenderableType]]:
    rows: list[tuple[str, RenderableType]] = [("RAM", _fill(facts["ram"])), ("SSD", _fill(facts["ssd"]))]
    if shared := facts["shared"]:
        moved = f"{format_size(shared['bytes_uploaded'])} up, {format_size(shared['bytes_downloaded'])} down"
        queue = f"{shared['pending_uploads']} waiting, {shared['errors']} errors"
        rows.append(("Shared", f"{printable(shared['url'])}: {moved}, {queue}"))
    return rows


def _problems(problems: list[str]) -> list[tuple[str, RenderableType]]:
    return [("Problem", Text(printable(problem), "red")) for problem in problems]


def stats(facts: dict[str, Any]) -> RenderableType:
    """Renders the time saved, the hit rate, the tiers and each model's savings."""
    size = {name: format_size(value) for name, value in facts.items() if "bytes" in name}
    since, today = time.strftime("%Y-%m-%d", time.localtime(facts["counted_since"])), facts["today"]
    saved = f"{_duration(facts['seconds_saved'])} since {since}; {_duration(today['seconds_saved'])} today"
    hit_rate = f"{_reuse(facts)}; {_rate(today)} today" if facts["tokens_asked"] else "no requests yet"
    rows = [("Time saved", saved), ("Hit rate", hit_rate), *_tiers(facts)]
    if facts["pinned_bytes"]:
        rows.append(("Pinned", size["pinned_bytes"]))
    served = {"workers": facts["tokens_served_live"]}
    served |= {name: facts[name.lower()]["tokens_served"] for name in ("RAM", "SSD", "shared") if facts[name.lower()]}
    by_reason = sorted(facts["misses"].items(), key=lambda item: -item[1])
    median, slowest = facts["restore_p50_seconds"] * 1e3, facts["restore_p99_seconds"] * 1e3
    rows += [
        *_problems(problems_in(facts)),
        ("", ""),
        ("Daemon up", f"{_span(facts['uptime_seconds'])}, in which:"),
        ("Reused from", ", ".join(f"{name} {count:,}" for name, count in served.items()) + " tokens"),
        ("Worked ahead", f"{facts['tokens_ahead']:,} tokens, of which {facts['tokens_ahead_used']:,} were used"),
        ("Restores", f"median {median:.1f} ms, 99th percentile {slowest:.1f} ms"),
        ("Misses", ", ".join(f"{kind.replace('_', ' ')} {count:,}" for kind, count in by_reason) or "none"),
        ("Written", f"{size['bytes_written']}; {size['bytes_written_today']} today; {size['unwritten_bytes']} queued"),
        (
            "Not written",
            f"{size['bytes_saved_by_dedup']} stored already, {size['bytes_saved_by_compression']} compressed away",
        ),
    ]
    return Group(_grid(rows), "", _by_model(facts["models"], _savings_of))


def _savings_of(model: dict[str, Any]) -> str:
    in_all = f"hit rate {_rate(model)}, saved {_duration(model['seconds_saved'])}"
    today = f"today {_rate(model['today'])}, {_duration(model['today']['seconds_saved'])}"
    return f"{format_size(model['bytes'])}  {in_all}; {today}"


def _contents_of(model: dict[str, Any]) -> str:
    sizes = format_size(model["bytes"]), f"{model['tokens']:,} tokens", f"used {_ago(model['last_used'])}"
    return "  ".join(filter(None, (model["id"], printable(model["engine"]), *sizes)))


def _by_model(rows: list[dict[str, Any]], describe: Callable[[dict[str, Any]], str]) -> RenderableType:
    """Two lines each, since a name is often as wide as the terminal."""
    lines = []
    for row in rows:
        lines += [Text(printable(row["name"]), "bold", overflow="fold"), Text(f"  {describe(row)}")]
    return Group(*lines) if rows else "Nothing is stored yet."


def models(rows: list[dict[str, Any]]) -> RenderableType:
    """Renders each stored model's name, id, engine, size and last use."""
    return _by_model(rows, _contents_of)


def _pin_of(row: dict[str, Any]) -> str:
    until = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["pinned_until"]))
    scope = " with its model" if row["pin_scope"] == "model" else ""
    reach = f" as far as token {row['pinned_tokens']:,}" if row["pinned_tokens"] < row["tokens"] else ""
    return f"pinned{scope}{reach}, until {until}"


def _ending_in(text: str, room: int) -> str:
    """Returns as much of a text's end as fits that many columns."""
    kept = next(text[start:] for start in range(len(text) + 1) if cell_len(text[start:]) + bool(start) <= room)
    return kept if kept == text else f"…{kept}"


def conversations(facts: dict[str, Any]) -> RenderableType:
    """Renders each conversation's id, size, tenant and pin, with its first question and its last line."""
    lines, room = [], max(console().width - 9, 20)
    for row in facts["prompts"]:
        sizes = f"{row['tokens']:,} tokens", format_size(row["bytes"]), f"used {_ago(row['last_used'])}"
        details = "  ".join(
            filter(None, (*sizes, row["tenant"] and f"tenant {row['tenant']}", printable(row["settings"])))
        )
        first = Text(printable(row["opening"]))
        first.truncate(room, overflow="ellipsis")
        lines += [
            Text.assemble((row["id"], "bold"), f"  {details}"),
            *([Text(f"  {_pin_of(row)}", "green")] if row["pinned"] else []),
            Text.assemble(("  First  ", "dim"), first),
            Text.assemble(("  Last   ", "dim"), _ending_in(printable(row["preview"]), room)),
        ]
    matching, total, page, pages = facts["matching"], facts["total"], facts["page"], facts["pages"]
    if matching < total:
        lines.append(Text(f"{matching:,} of {total:,} conversations {'matches' if matching == 1 else 'match'}."))
    if page > pages > 0:
        lines.append(Text(f"The last page is {pages:,}."))
    elif pages > 1:
        lines.append(Text(f"Page {page:,} of {pages:,}." + (f" For the next, add --page {page + 1}." * (page < pages))))
    if total and not facts["is_text"]:
        lines.append(Text(_NO_TOKENIZER))
    return Group(*lines)


def _sides(fork: dict[str, Any]) -> list[tuple[str, RenderableType]]:
    """One line each, with the point where they part marked in the same column."""
    room = max(console().width - 16, 30)
    before = printable(fork["before"])[-(room * 2 // 5) :]
    return [
        (
            f"  {label}",
            Text.assemble(f"…{before}", ("│", "bold"), (printable(fork[side])[: room - len(before)], colour)),
        )
        for label, side, colour in (("Stored", "stored", "green"), ("Asked", "asked", "red"))
    ]


def misses(rows: list[dict[str, Any]]) -> RenderableType:
    """Renders each group of misses with its cost, the text at which it diverged, and advice."""
    lines: list[RenderableType] = []
    for row in rows:
        times = f"{row['count']:,} requests, the last" if row["count"] > 1 else "1 request,"
        title = f"{row['tokens_lost']:,} tokens lost in {times} {_ago(row['time'])}"
        details: list[tuple[str, RenderableType]] = [
            ("  Model", printable(row["model"])),
            ("  Reused", f"{row['restored']:,} of {row['asked']:,} tokens: {printable(row['text'])}"),
            *(_sides(row["fork"]) if row["fork"] else ()),
            ("  Advice", row["advice"]),
        ]
        lines += [Text(title, "bold"), _grid(details), ""]
    if any(row["fork"] and not row["fork"]["is_text"] for row in rows):
        lines += [_NO_TOKENIZER, ""]
    return Group(*lines[:-1])


def _worker(worker: dict[str, Any], host: str) -> list[tuple[str, RenderableType]]:
    where = "" if worker["host"] == host else f" on {worker['host']}"
    about = f"{worker['program']} (pid {worker['pid']}{where})", worker["model"], f"seen {_ago(worker['last_seen'])}"
    rows: list[tuple[str, RenderableType]] = [("Worker", printable(", ".join(filter(None, about))))]
    for request in worker["requests"]:
        model = "" if request["model"] == worker["model"] else f"for {request['model']}"
        details = ", ".join(filter(None, (request["counts"], model, f"{_duration(request['seconds'])} so far")))
        rows.append(("  Request", printable(f"{request['text']}: {details}")))
    if worker["requests_left_out"]:
        rows.append(("", f"and {worker['requests_left_out']:,} more"))
    return rows


def status(facts: dict[str, Any]) -> RenderableType:
    """Renders the daemon's process, paths, tiers, workers with their requests, and problems."""
    rows: list[tuple[str, RenderableType]] = [
        ("Daemon", f"pid {facts['pid']}, version {printable(facts['version'])}, up {_span(facts['uptime_seconds'])}"),
        ("Folder", printable(facts["directory"])),
        *(("Socket", printable(address)) for address in facts["addresses"]),
        ("Log", printable(facts["log_file"]) or "its standard error; see `kvstore-cli logs`"),
        *_tiers(facts),
    ]
    if key := about_shared_key(facts["shared"]):
        rows.append(("Shared key", printable(key)))
    if reason := facts["ssd"]["budget_reason"]:
        rows.append(("Disk budget", f"{format_size(facts['ssd']['budget_bytes'])}, {printable(reason)}"))
    for each in facts["workers"]:
        rows += _worker(each, facts["host"])
    if not facts["workers"]:
        rows.append(("Workers", "none"))
    return _grid([*rows, *(_problems(facts["problems"]) or [("Problems", "none")])])


def watch(client: Client) -> None:
    """Redraws the stats each second until interrupted, and waits for a daemon that is away."""
    with Live(console=console(), auto_refresh=False) as live:
        while True:
            try:
                live.update(stats(client.stats()), refresh=True)
            except Unavailable as error:
                live.update(Text(f"{error}; waiting for it", "red"), refresh=True)
            time.sleep(1)
