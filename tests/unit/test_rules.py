"""Retention, on numbers alone."""

from hypothesis import given
from hypothesis import strategies as st

from kvstore.retention.rules import Branch, Point, outgrown, owned, role_after_put
from kvstore.v1.kvstore_pb2 import Checkpoint

PUT, TURN, REPLY, BRANCH = Checkpoint.PUT, Checkpoint.TURN, Checkpoint.REPLY, Checkpoint.BRANCH


def among(*branches):
    return lambda start, end: [branch for branch in branches if start <= branch.fork <= end]


def turns(*lengths, role=TURN):
    return [Point(length, role, length) for length in sorted(lengths, reverse=True)]


@given(st.lists(st.tuples(st.integers(1, 3000), st.sampled_from([TURN] * 8 + [REPLY, PUT, BRANCH])), max_size=200))
def test_a_line_keeps_its_ends_what_was_asked_for_and_few_besides(steps):
    line, added, length = [], [], 0
    for step, role in steps:
        length += step
        added.insert(0, Point(length, role, length))
        line.insert(0, added[0])
        gone = outgrown(line, among())
        line = [point for point in line if point not in gone]
    asked = [point for point in added if point.role in (PUT, BRANCH)]
    assert {*added[:3], *added[-1:], *asked} <= set(line)
    assert len(line) <= len(asked) + 4 + 3 * length.bit_length()


LINE = turns(100, 110, 120, 5000, 5010, 5020)


def test_a_dropped_reply_goes_with_its_turn():
    reply = Point(150, REPLY, 111)
    assert set(outgrown(LINE, among(Branch(112, [reply])))) == {*turns(110, 120), reply}


def test_a_turn_stays_where_another_conversation_starts():
    for other in ([Point(150, TURN, 111)], [Point(150, PUT, 111)], [Point(150, REPLY, 111), Point(900, REPLY, 112)]):
        assert outgrown(LINE, among(Branch(112, other))) == turns(120)


def test_a_reply_that_is_older_than_the_turn_is_another_conversation():
    assert outgrown(LINE, among(Branch(112, [Point(3000, REPLY, 1)]))) == turns(120)


def test_a_put_makes_an_automatic_checkpoint_permanent_and_nothing_undoes_that():
    assert [role_after_put(stored, PUT) for stored in (TURN, REPLY, BRANCH)] == [PUT] * 3
    assert [role_after_put(PUT, role) for role in (TURN, REPLY, BRANCH)] == [PUT] * 3
    assert (role_after_put(TURN, BRANCH), role_after_put(BRANCH, TURN)) == (BRANCH, BRANCH)


def test_an_evicted_prompt_owns_its_checkpoints_back_to_a_put_or_a_fork():
    assert owned(LINE, 5020, 5020, among()) == LINE
    assert owned([*LINE[:3], Point(120, PUT, 120), *LINE[4:]], 5020, 5020, among()) == LINE[:3]
    assert owned(LINE, 5020, 5020, among(Branch(115, [Point(900, TURN, 6000)]))) == LINE[:4]
