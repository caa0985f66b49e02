"""What the user types through the day, and what the model replies."""

from typing import NamedTuple

from scripted import step

SUMMARY_MARK = "So far the parts of this project have been read one by one"
_FINDING = "Each sums one field of the entries that pass a test, and none is changed. "
SUMMARY = step(f"<summary>{SUMMARY_MARK}. {_FINDING * 15}</summary>")
LONG_ANSWER = "This function sums a field of some entries. " * 300
SUB_TASKS = ("Report on what parts 20 and 21 add up.", "Report on what parts 22 and 23 add up.")


class Step(NamedTuple):
    name: str
    message: str
    reads: range = range(0)
    """The files that the model reads, one in each reply, before it answers."""
    is_new: bool = False
    """It starts a conversation."""
    kind: str = ""
    """What else happens, before it or during it."""


FIRST_TASK = Step("A first task of six calls", "Find out how this project adds up its orders.", range(6), is_new=True)
BASIC_DAY = (
    Step("The next message", "Thank you. Which of those parts would you look at first, if the totals were wrong?"),
    Step("A task of two calls", "Check the next two parts in the same way.", range(6, 8)),
    Step("A message after a restart", "Is there anything in them that worries you?", kind="restart"),
    Step("A message on the next day", "Good morning. Where did we leave off?", kind="next day"),
    Step("A new conversation", "What would be a good name for a helper that sums a field?", is_new=True),
    Step("One in another folder", "What is the first thing to do in a project like this?", is_new=True, kind="folder"),
)
FURTHER_STEPS = (
    Step("A task for two sub-agents", "Have two sub-agents go through the parts from 20 on.", kind="delegate"),
    Step("A task that is cancelled", "Read four parts and describe every function.", range(4), kind="cancel"),
    Step("The message after it", "Stop, that is too much. One sentence will do."),
    Step("A task in plan mode", "Plan how to merge the next two parts.", range(4, 6), kind="plan"),
    Step("A message out of plan mode", "That plan is fine, but we will leave it for later.", kind="default"),
    Step("A task that loads a tool", "Get ready to edit a notebook, then read two more.", range(6, 8), kind="load"),
    Step("A task of four calls", "Go on with four more parts.", range(8, 12)),
    Step("A compaction, and a message", "Now tell me what is left to do.", kind="compact"),
)
DAY = (FIRST_TASK, *BASIC_DAY, *FURTHER_STEPS)
OVERFLOW = (
    Step("A task that outgrows the context", "Read every part of this project.", range(60), is_new=True),
    Step("The message after it", "What have you learned from all that?"),
    Step("One after the user's /compact", "Is there room to go on now?"),
)


def answer_to(message):
    return f"That is settled ({len(message)})."


def _replies(driver, message, reads, kind=""):
    rounds = [[driver.shell(f"cat part{number}.py")] for number in reads]
    if kind == "load" and driver.load_tool:
        rounds.insert(0, [driver.load_tool])
    if kind == "delegate":
        rounds = driver.delegate(SUB_TASKS) or []
    text = answer_to(message)
    if kind == "cancel":
        text = LONG_ANSWER
    working = [step("I will look at that.", "The next part should tell me more.", calls) for calls in rounds]
    return [*working, step(text, "I have seen enough to answer.")]


def replies_for(driver):
    """Returns the model's replies to each message, in order."""
    replies = {each.message: _replies(driver, each.message, each.reads, each.kind) for each in (*DAY, *OVERFLOW)}
    for task, first in zip(SUB_TASKS, (20, 22), strict=True):
        replies[task] = _replies(driver, task, range(first, first + 2))
    return replies
