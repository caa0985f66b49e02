"""What the servers are working on now, in words."""

from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.client import as_dict

_WORDS_FOR_STATE = {
    "queued": "Waiting for the model to end a step",
    "loading": "Waiting for the model to load",
    "swap": "Waiting for running requests to end, so that the model can be swapped",
    "tokenizing": "Tokenizing",
    "slot": "Waiting for a slot, which other requests hold",
    "leader": "Waiting for another request, which is preparing its prefix",
    "claim": "Waiting for another worker, which is computing its prefix",
    "memory": "Waiting for memory",
    "saves": "Waiting for saves to reach the daemon",
    "restore": "Waiting for a restore",
    "prefill": "Prefilling",
    "decode": "Decoding",
}


def _counts(row: dict[str, Any]) -> str:
    if not row["prompt_tokens"]:
        return ""
    counts = [f"{row['prompt_tokens']:,} prompt tokens"]
    if row["state"] in ("prefill", "leader", "claim") or (row["state"] == "saves" and row["done_tokens"]):
        counts = [f"{row['done_tokens']:,} of {row['prompt_tokens']:,} tokens done"]
    if row["reused_tokens"] is not None:
        counts.append(f"{row['reused_tokens']:,} reused")
    if row["step_tokens"]:
        counts.append(f"computing the next {row['step_tokens']:,}")
    if row["reply_tokens"]:
        counts.append(f"{row['reply_tokens']:,} generated")
    return ", ".join(counts)


def _explain(request: pb.RunningRequest) -> dict[str, Any]:
    row = as_dict(request)
    row["state"] = pb.RunningRequest.State.Name(request.state).lower()
    text = _WORDS_FOR_STATE[row["state"]]
    return row | {"text": f"Work ahead: {text.lower()}" if request.is_ahead else text, "counts": _counts(row)}


def workers_in(status: pb.StatusResponse) -> list[dict[str, Any]]:
    """Returns the daemon's workers as plain values, each with its running requests, oldest first."""
    return [
        as_dict(seen.worker)
        | {
            "model": seen.model,
            "last_seen": seen.last_seen,
            "requests": list(map(_explain, seen.running.requests)),
            "requests_left_out": seen.running.left_out,
        }
        for seen in status.workers
    ]
