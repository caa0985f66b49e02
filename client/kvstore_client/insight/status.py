"""A running daemon, and what is wrong with it."""

import importlib.metadata
from typing import Any

from kvstore_client.client import Client, as_dict
from kvstore_client.insight.requests import workers_in


def problems_in(stats: dict[str, Any]) -> list[str]:
    """Returns a message for each tier that has a problem, and one if damage was found."""
    tiers = {"RAM": stats["ram"], "SSD": stats["ssd"], "Shared tier": stats["shared"]}
    problems = [f"{name}: {tier['problem']}" for name, tier in tiers.items() if tier and tier["problem"]]
    if stats["damaged"]:
        problems.append(f"Damage was found {stats['damaged']:,} times; see `kvstore-cli logs`")
    return problems


def about_shared_key(shared: dict[str, Any] | None) -> str | None:
    """Returns where the shared tier's key is, or how to get one. None if there is no such tier, or it is not open."""
    if shared is None or shared["encrypted"] is None:
        return None
    if shared["encrypted"]:
        return f"{shared['key_file']}; each other machine needs a private copy"
    return (
        "none, so whoever can read the bucket can read your prompts. To encrypt, give every daemon a new prefix, "
        "without `--shared-key none`; then empty this one with `kvstore-cli trim`"
    )


def daemon_status(client: Client) -> dict[str, Any]:
    """Returns the daemon's process, workers and their requests, tiers and problems, as plain values."""
    status, stats = client.link.status(), client.stats()
    facts = as_dict(status)
    facts["workers"] = workers_in(status)
    facts |= {name: stats[name] for name in ("uptime_seconds", "ram", "ssd", "shared")}
    facts["problems"] = problems_in(stats)
    if facts["version"] != (installed := importlib.metadata.version("mlx-kvstore")):
        facts["problems"].append(
            f"The daemon is of version {facts['version']}, and {installed} is installed; restart it"
        )
    return facts
