"""The predicted next prompt, over the real templates and random conversations."""

import dataclasses
import itertools

import pytest

import scripted
from kvstore.wire.limits import MAX_TOKENS
from kvstore_client.api.backend.clients import Habits
from kvstore_client.chat.predicting import predict
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.request import ChatRequest, Message, ToolCall
from kvstore_client.tokens import common_length
from scripted_chats import WRITE, OtherTemplate, chat_model, conversation, user

HEADER_TOKENS = 12


def assert_predicts(model, earlier, reply, later):
    """The prediction is how the later prompt begins, and leaves out none of the reply."""
    prompt, length = predict(earlier, reply, model, MAX_TOKENS)
    real = prepare_prompt(later, model).ids
    assert common_length(prompt.ids, real) >= length
    assert length >= common_length(prompt.ids, real) - HEADER_TOKENS


@pytest.mark.parametrize("template", scripted.TEMPLATES)
def test_the_next_prompt_begins_with_the_prediction(template):
    compared = 0
    for seed in range(3):
        for earlier, later in itertools.pairwise(conversation(seed)):
            reply, *others = later.messages[len(earlier.messages) :]
            # Nothing tells of a user who breaks into a tool loop.
            if not reply.tool_calls or all(each.role == "tool" for each in others):
                assert_predicts(chat_model(template), earlier, reply, later)
                compared += 1
    assert compared > 10


def test_a_template_that_shows_a_calls_id_is_predicted_up_to_it():
    model = OtherTemplate("qwen3_6")
    model.source = model.source.replace("'<tool_call>\\n<function='", "'<tool_call>' + tool_call.id + '\\n<function='")
    model.source = model.source.replace(
        "set tool_call = tool_call.function", "set tool_call = dict(tool_call.function, id=tool_call.id)"
    )
    earlier = ChatRequest(messages=(user("Write it."),), tools=(WRITE,))
    reply = Message("assistant", (), "I will.", (ToolCall("call_real", "write", '{"path": "a"}'),))
    later = dataclasses.replace(earlier, messages=(*earlier.messages, reply, Message("tool", ("Done.",))))
    assert "call_real" in model.tokenizer.decode(prepare_prompt(later, model).tokens.tolist())
    assert_predicts(model, earlier, reply, later)


def test_the_first_reasoning_to_come_back_is_predicted_to_change_the_earlier_turns():
    """It turns on the template's switch for keeping reasoning, under which a reply without any is laid out anew."""
    model = chat_model("qwen3.6")
    earlier = ChatRequest(messages=(user("One."), Message("assistant", ("No thought.",)), user("Two.")))
    request, reply = Habits(returns_reasoning=True).as_returned(earlier, Message("assistant", ("Yes.",), "Hm."))
    later = dataclasses.replace(earlier, messages=(*earlier.messages, reply, user("Three.")))
    assert_predicts(model, request, reply, later)
    assert predict(request, reply, model, MAX_TOKENS).length > len(prepare_prompt(earlier, model).ids)


@pytest.mark.parametrize("heard", [[], [Message("assistant", ("I was about to",))]])
def test_after_a_cancel_the_loop_is_predicted_whether_or_not_the_client_keeps_what_it_heard(heard):
    model = chat_model("qwen3.5")
    call = Message("assistant", (), "Let me.", (ToolCall("call_1", "write", '{"path": "a"}'),))
    earlier = ChatRequest(messages=(user("Go."), call, Message("tool", ("Long " * 99,))), tools=(WRITE,))
    later = dataclasses.replace(earlier, messages=(*earlier.messages, *heard, user("Stop.")))
    assert_predicts(model, earlier, None, later)
