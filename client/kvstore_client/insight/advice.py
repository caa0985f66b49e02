"""What to do about a miss. Most people run an agent that others wrote, so what they can do comes first."""

from kvstore_client.insight.causes import Cause

_MOVE_IT = "In a prompt of your own, move it to the end."
_KEEP_TOOLS = "Set up MCP servers and plugins before a session, and keep to one mode within it."

FOR_CAUSE = {
    Cause.BILLING_HEADER: (
        "A billing header changes with each request. For Claude Code, set CLAUDE_CODE_ATTRIBUTION_HEADER=0."
    ),
    Cause.CLOCK: f"A date or a time changes here. If an agent writes it, start a new chat when it changes. {_MOVE_IT}",
    Cause.NONCE: f"An id or a random value changes here. Look for a hook or a plugin that adds it. {_MOVE_IT}",
    Cause.OTHER_FOLDER: "The prompt names another folder. Each costs this once, so start the agent in the same one.",
    Cause.TOOL_ADDED: f"A tool was added, and all that follows it was computed again. {_KEEP_TOOLS}",
    Cause.TOOL_REMOVED: f"A tool is missing. That is expected once for each kind of sub-agent. {_KEEP_TOOLS}",
    Cause.TOOL_CHANGED: (
        "A tool's description or schema changed. That is expected once in another mode, such as plan mode, "
        "and after an update of the agent or an MCP server. If it recurs, turn that tool off."
    ),
    Cause.REORDERED_TOOLS: (
        "The tools come in another order. If it recurs, turn off the MCP server that shuffles them. "
        "In a program of your own, sort them by name."
    ),
    Cause.REORDERED: "The same passages come in another order. In a prompt of your own, keep to a fixed one.",
    Cause.REASONING_DROPPED: (
        "Earlier reasoning was left out, so the calls and results after it were computed again. Choose a model whose "
        "template can keep it, such as Qwen3.6, and a client that sends it back."
    ),
    Cause.REPLY_REWRITTEN: (
        "A reply came back otherwise than the model wrote it. The template or the client lays it out anew; "
        "it costs that reply once, and needs no fix."
    ),
    Cause.RESULT_CHANGED: (
        "An earlier tool result was cleared or changed. Turn off the agent's pruning of old output, "
        "or declare a larger context window to it."
    ),
    Cause.COMPACTION: (
        "The agent replaced its history with a summary. Declare the largest context window that fits, "
        "so that it compacts less often."
    ),
    Cause.NEW_CHAT: (
        "A new chat or sub-agent began, and the agent puts its notes after the first message. "
        "Each new chat costs this once; going on with an earlier one does not."
    ),
    Cause.EDITED: (
        "Something changed here, and the text after it did not. That is expected once after you edit a message, "
        "instructions or settings. If it recurs in a prompt of your own, move what changes to the end."
    ),
    Cause.NEW_TEXT: "The prompt goes on with other text, as a new question or chat does. Nothing to fix.",
}

_FOR_REASON = {
    "nothing_stored": "This happens once after a change of weights, adapter or engine.",
    "other_settings": "Use the same kv_bits, group size, max_kv_size and draft model on every worker.",
    "no_checkpoint": "Put the cache where prompts part, or use stream_generate, which takes checkpoints by itself.",
    "damaged": "The next put repairs it. If it recurs, run `kvstore-cli check` and look at the disk.",
    "evicted": "Raise --disk-budget or the model's quota, pin the prompt, or give other models a quota.",
    "not_ready": (
        "The template or the client lays the last turn out anew, and the server computes that while it is idle. "
        "A longer pause hides it. So does a model whose template keeps earlier reasoning, such as Qwen3.6."
    ),
    "busy": "Raise --budget, or run fewer transfers at once.",
}
_CHECKPOINT_TAKEN = "This model resumes only at checkpoints, and had none here. One is taken for next time."


def for_reason(kind: str, takes_checkpoints: bool) -> str:
    """Returns the advice for a miss that its text does not explain."""
    return _CHECKPOINT_TAKEN if kind == "no_checkpoint" and takes_checkpoints else _FOR_REASON.get(kind, "")
