"""Says where a sequence stands, for a user who is waiting.

Another thread than the model's calls this and takes no lock, so it only reads, and each field once.
"""

import time

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.parking import WaitingFor
from kvstore_client.runtime.sequence import Sequence, Stage

_STATE_OF_WAIT = {
    WaitingFor.SLOT: pb.RunningRequest.SLOT,
    WaitingFor.LEADER: pb.RunningRequest.LEADER,
    WaitingFor.MEMORY: pb.RunningRequest.MEMORY,
    WaitingFor.SAVES: pb.RunningRequest.SAVES,
    WaitingFor.CLAIM: pb.RunningRequest.CLAIM,
    WaitingFor.RESTORE: pb.RunningRequest.RESTORE,
    WaitingFor.TOKENS: pb.RunningRequest.TOKENIZING,
}


def _state_while_parked(seq: Sequence) -> pb.RunningRequest.State:
    task = seq.task
    reason = task.waiting_for if task else None
    if reason == WaitingFor.CLAIM and seq.progress.done_by_other is not None:
        return pb.RunningRequest.CLAIM
    if task is None or reason is None or task.has_finished_work:
        return pb.RunningRequest.QUEUED
    # Until the daemon has answered a claim, nobody is known to hold it.
    return pb.RunningRequest.RESTORE if reason == WaitingFor.CLAIM else _STATE_OF_WAIT[reason]


def describe(seq: Sequence) -> pb.RunningRequest:
    """Returns a sequence's state and its counts of tokens."""
    progress, stage, task = seq.progress, seq.stage, seq.task
    num_prompt = (seq.ahead.length if seq.ahead else 0) or len(seq.prompt.ids)
    row = pb.RunningRequest(
        is_ahead=seq.ahead is not None,
        seconds=time.monotonic() - progress.made_at,
        prompt_tokens=num_prompt,
        reused_tokens=progress.reused,
        reply_tokens=seq.num_replied_before + len(seq.reply),
    )
    done = min(progress.done, num_prompt)
    if stage in (Stage.QUEUED, Stage.OPENING):
        row.state = _state_while_parked(seq)
        if row.state in (pb.RunningRequest.LEADER, pb.RunningRequest.CLAIM):
            row.done_tokens = min(progress.done_by_other or 0, num_prompt)
    elif stage == Stage.PREFILLING:
        is_saving = task is not None and task.waiting_for == WaitingFor.SAVES and not task.has_finished_work
        row.state = pb.RunningRequest.SAVES if is_saving else pb.RunningRequest.PREFILL
        row.done_tokens, row.step_tokens = done, max(progress.step_end - done, 0)
    elif not row.reply_tokens and done + 1 < num_prompt:  # A prompt that cannot be split is the reply's first step.
        row.state, row.done_tokens, row.step_tokens = pb.RunningRequest.PREFILL, done, num_prompt - done
    else:
        row.state, row.done_tokens = pb.RunningRequest.DECODE, num_prompt
    return row
