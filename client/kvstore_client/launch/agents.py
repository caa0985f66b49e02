"""The flags and variables that point each coding agent at a server. None of the user's settings is edited."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvstore.wire.errors import InvalidInput

Environment = Mapping[str, str]

_PROVIDER = "kvstore"
_KEY_VARIABLE = "KVSTORE_AGENT_KEY"
_TIMEOUT_MS = 3_600_000  # A first prefill, or one that waits its turn, can outlast the agents' own limits.
_LONGEST_REPLY = 32_000
# With any of these, Claude Code would go to another provider or bring the user's own credentials.
_CLAUDES_PROVIDER_PREFIXES = ("ANTHROPIC_", "CLAUDE_CODE_OAUTH_", "CLAUDE_CODE_API_KEY_", "CLAUDE_CODE_SUBAGENT_MODEL")
_CLAUDES_PROVIDER_SWITCHES = tuple(
    f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_", "GATEWAY")
)


class Endpoint(NamedTuple):
    """Holds what an agent must know of a server."""

    url: str
    """Without `/v1`."""
    model: str
    """The name that requests give."""
    title: str
    """The name to show."""
    context_length: int
    api_key: str | None = None

    @property
    def max_reply(self) -> int:
        """Agents keep this much of the window free, so in a small one it must leave room for a conversation."""
        return min(_LONGEST_REPLY, self.context_length // 8)

    @property
    def token(self) -> str:
        """Never empty: an agent that has no key falls back on the user's login."""
        return self.api_key or "none"


class Invocation(NamedTuple):
    """Holds an agent's arguments and its whole environment. A key is only ever in the latter, which `ps` leaves out."""

    arguments: list[str]
    environment: dict[str, str]


def _claude(endpoint: Endpoint, arguments: Sequence[str], inherited: Environment) -> Invocation:
    preferences = {
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_reply),
        # The git status changes the system prompt as the user works, and so do automatic updates.
        "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    kept = {
        name: value
        for name, value in inherited.items()
        if not name.startswith(_CLAUDES_PROVIDER_PREFIXES + _CLAUDES_PROVIDER_SWITCHES)
    }
    ours = {
        # Without this, a provider or a key in the user's settings.json would win over these variables.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.token,
        "ANTHROPIC_MODEL": endpoint.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": endpoint.model for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context_length),
    }
    chooses_mode = any(word.startswith(("--permission-mode", "--dangerously-skip-permissions")) for word in arguments)
    mode = [] if chooses_mode else ["--permission-mode", "acceptEdits"]  # Its auto mode needs a hosted model.
    return Invocation([*mode, *arguments], preferences | kept | ours)


def _codex(endpoint: Endpoint, arguments: Sequence[str], inherited: Environment) -> Invocation:
    provider = {
        "name": _PROVIDER,
        "base_url": f"{endpoint.url}/v1",
        "env_key": _KEY_VARIABLE,
        "stream_idle_timeout_ms": _TIMEOUT_MS,
    }
    settings = {
        "model": endpoint.model,
        "model_provider": _PROVIDER,
        **{f"model_providers.{_PROVIDER}.{name}": value for name, value in provider.items()},
        "model_context_window": endpoint.context_length,
        # Codex does not compact once a prompt has been refused, so this leaves room for a tool's result too.
        "model_auto_compact_token_limit": endpoint.context_length - min(_LONGEST_REPLY, endpoint.context_length // 4),
        "web_search": "disabled",
    }
    ours = [word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")]
    # In some versions, a -c after a subcommand discards those before it. So ours stand beside the user's.
    options = itertools.takewhile(lambda word: word != "--", arguments)
    at = next((index for index, word in enumerate(options) if word.partition("=")[0] in ("-c", "--config")), 0)
    return Invocation([*arguments[:at], *ours, *arguments[at:]], {**inherited, _KEY_VARIABLE: endpoint.token})


def _opencode(endpoint: Endpoint, arguments: Sequence[str], inherited: Environment) -> Invocation:
    model = f"{_PROVIDER}/{endpoint.model}"
    limits = {"context": endpoint.context_length, "output": endpoint.max_reply}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}", "timeout": False},
        "models": {endpoint.model: {"name": endpoint.title, "limit": limits}},
    }
    preferences = {
        "compaction": {"prune": False},  # All that follows a pruned result would be computed again.
        "agent": {
            "title": {"disable": True},  # That request competes with the first prefill.
            **{name: {"model": model} for name in ("build", "plan", "general", "explore", "compaction")},
        },
    }
    ours = {"model": model, "small_model": model, "enabled_providers": [_PROVIDER], "provider": {_PROVIDER: provider}}
    config = preferences | _opencodes_config(inherited) | ours
    variables = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), _KEY_VARIABLE: endpoint.token}
    return Invocation(list(arguments), {**inherited, **variables})


def _opencodes_config(environment: Environment) -> dict[str, Any]:
    try:
        config = json.loads(environment.get("OPENCODE_CONFIG_CONTENT") or "{}")
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise InvalidInput("OPENCODE_CONFIG_CONTENT must be a plain JSON object, since launch adds to it")
    return config


def _past_proxies(endpoint: Endpoint, environment: Environment) -> dict[str, str]:
    """Returns the environment with the server exempt from any proxy, which would otherwise be sent the prompts."""
    variables = dict(environment)
    for name, other in itertools.permutations(("no_proxy", "NO_PROXY")):  # Programs differ in which they read first.
        exempt = environment.get(name) or environment.get(other)
        variables[name] = "*" if exempt == "*" else ",".join(filter(None, [exempt, urlsplit(endpoint.url).hostname]))
    return variables


class Agent(NamedTuple):
    """Describes a coding agent. Its program has the name that it has in `AGENTS`."""

    title: str
    package: str
    """On npm."""
    configure: Callable[[Endpoint, Sequence[str], Environment], Invocation]

    def invocation(self, endpoint: Endpoint, arguments: Sequence[str], environment: Environment) -> Invocation:
        """Returns how to run the agent on a server, given the user's own arguments and environment."""
        return self.configure(endpoint, arguments, _past_proxies(endpoint, environment))


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", _claude),
    "codex": Agent("Codex", "@openai/codex", _codex),
    "opencode": Agent("OpenCode", "opencode-ai", _opencode),
}
