"""What a chat template can render, found by trying it once on made-up conversations."""

from dataclasses import dataclass
from typing import Any

from kvstore_client.chat.per_model import per_model
from kvstore_client.models.loaded import ChatModel

TemplateMessage = dict[str, Any]
"""A message in transformers' form."""

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
PROBE_REASONING, PROBE_TEXT, PROBE_TOOL = "Zreasoning", "Ztext", "ztool"

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_KEEP_SWITCHES = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_TOOL = {"name": PROBE_TOOL, "description": "Zdescription", "parameters": _PARAMETERS}


@dataclass(frozen=True)
class TemplateTraits:
    """Says what a template takes. The three maps give the role under which a system or developer message shows."""

    first_roles: dict[str, str]
    leading_roles: dict[str, str]
    """After other such messages alone."""
    later_roles: dict[str, str]
    result_role: str
    reasoning_key: str
    keep_switches: dict[str, bool]
    """The arguments that make it keep the reasoning of earlier turns."""
    efforts: tuple[str, ...]
    """Those of `EFFORTS` that it does not refuse."""
    takes_unknown_arguments: bool
    needs_alternation: bool
    needs_descriptions: bool
    takes_one_call: bool
    """It drops or refuses a message's second call."""
    refuses_text_with_reasoning: bool
    """In a message with a call."""
    drops_media_in_results: bool
    sample_reply: str
    """How it writes a turn of `PROBE_REASONING`, `PROBE_TEXT` and a call of `PROBE_TOOL`, and all that follows."""


def _said(role: str, content: Any) -> TemplateMessage:
    return {"role": role, "content": content}


def _calling(*values: str, content: str = "", **keys: str) -> list[TemplateMessage]:
    """Returns a turn with a call for each value, and their results."""
    ids = [f"call0000{index}" for index in range(len(values))]  # Mistral's templates demand nine characters.
    calls = [
        {"id": id_, "type": "function", "function": {"name": PROBE_TOOL, "arguments": {"a": value}}}
        for id_, value in zip(ids, values, strict=True)
    ]
    results = [_said("tool", "Zresult") | {"tool_call_id": id_} for id_ in ids]
    return [_said("assistant", content) | {"tool_calls": calls} | keys, *results]


_QUESTION, _ANSWER, _NEXT = _said("user", "Zquestion"), _said("assistant", "Zanswer"), _said("user", "Znext")


class _Prober:
    def __init__(self, model: ChatModel, has_tools: bool) -> None:
        self._model = model
        self._arguments = {"tools": [{"type": "function", "function": _TOOL}]} if has_tools else {}

    def render(self, *messages: TemplateMessage, **arguments: Any) -> str:
        """Returns no text if the template refuses."""
        try:
            copies = [dict(each) for each in messages]
            return self._model.apply_template(copies, add_generation_prompt=True, **self._arguments | arguments)
        except Exception:  # Templates raise what they like.
            return ""

    def shows_in_order(self, *messages: TemplateMessage) -> bool:
        text = self.render(*messages)
        places = [text.find(each["content"]) for each in messages]
        return min(places) >= 0 and places == sorted(places)

    def roles(self, *places: tuple[list[TemplateMessage], list[TemplateMessage]]) -> dict[str, str]:
        """Each place has the messages before it and those after it."""

        def fits(role: str) -> bool:
            return all(self.shows_in_order(*before, _said(role, "Zrule"), *after) for before, after in places)

        system = "system" if fits("system") else "user"
        return {"system": system, "developer": "developer" if fits("developer") else system}

    def reasoning_key(self) -> str:
        for key in _REASONING_KEYS:
            reasoning = {key: PROBE_REASONING}
            for turn in (_calling("Z1", **reasoning), [_ANSWER | reasoning]):
                if PROBE_REASONING in self.render(_QUESTION, *turn):
                    return key
        return _REASONING_KEYS[0]

    def keep_switches(self, key: str) -> dict[str, bool]:
        reasoning = {key: PROBE_REASONING}
        chat = [_QUESTION, *_calling("Z1", **reasoning), _ANSWER | reasoning, _NEXT]
        usual = self.render(*chat).count(PROBE_REASONING)
        return {
            name: value
            for name, value in _KEEP_SWITCHES.items()
            if self.render(*chat, **{name: value}).count(PROBE_REASONING) > usual
        }

    def drops_media_in_results(self) -> bool:
        call, result = _calling("Z1")
        parts = [{"type": "text", "text": "Zresult"}]
        without, with_image = (
            self.render(_QUESTION, call, result | {"content": each}) for each in (parts, [*parts, {"type": "image"}])
        )
        is_printed_as_data = any(each in with_image for each in ("'image'", '"image"'))
        return with_image in ("", without) or is_printed_as_data


@per_model
def traits_of(model: ChatModel, has_tools: bool) -> TemplateTraits:
    """Returns the traits of the template that a model uses with tools, or of the one that it uses without."""
    prober = _Prober(model, has_tools)
    render, key = prober.render, prober.reasoning_key()
    first_roles = prober.roles(([], [_QUESTION]))
    one_call = render(_QUESTION, *_calling("Z1"))
    reasoned = render(_QUESTION, *_calling("Z1", **{key: PROBE_REASONING}))
    whole = render(_QUESTION, *_calling("Z1", content=PROBE_TEXT, **{key: PROBE_REASONING}))
    undescribed = [{"type": "function", "function": {"name": PROBE_TOOL, "parameters": _PARAMETERS}}]
    return TemplateTraits(
        first_roles=first_roles,
        leading_roles=prober.roles(([_said(first_roles["system"], "Zfirst")], [_QUESTION])),
        later_roles=prober.roles(([_QUESTION, _ANSWER], [_NEXT]), ([_QUESTION], [])),
        result_role="tool" if "Zresult" in one_call else "user",
        reasoning_key=key,
        keep_switches=prober.keep_switches(key),
        efforts=tuple(each for each in EFFORTS if render(_QUESTION, reasoning_effort=each, enable_thinking=True)),
        takes_unknown_arguments=bool(render(_QUESTION, zunknown=True)),
        needs_alternation=not render(_QUESTION, _NEXT),
        needs_descriptions=has_tools and not render(_QUESTION, tools=undescribed),
        takes_one_call="Z1" in one_call and "Z2" not in render(_QUESTION, *_calling("Z1", "Z2")),
        refuses_text_with_reasoning=bool(reasoned) and not whole,
        drops_media_in_results=prober.drops_media_in_results(),
        sample_reply=(whole or reasoned).partition(_QUESTION["content"])[2],
    )
