"""Retention, on numbers alone."""

from hypothesis import given
from hypothesis import strategies as st

from kvstore.retention.rules import (
    Branch,
    Point,
    before_the_question,
    due,
    has_taken_another_turn,
    is_shared,
    outgrown,
    owned,
    replaced_turns,
    restarts,
    role_after_put,
    stale,
    with_waypoints,
)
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
    assert {*added[:4], *added[-1:], *asked} <= set(line)
    assert len(line) <= len(asked) + 4 + 3 * length.bit_length()


LINE = turns(100, 110, 120, 5000, 5010, 5015, 5020)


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
    assert owned([*LINE[:4], Point(120, PUT, 120), *LINE[5:]], 5020, 5020, among()) == LINE[:4]
    assert owned(LINE, 5020, 5020, among(Branch(115, [Point(900, TURN, 6000)]))) == LINE[:5]


def in_ram(points):
    return [point._replace(is_durable=False) for point in points]


def test_state_is_due_every_16000_tokens_and_a_turns_is_preferred_to_a_replys():
    assert due([*in_ram(turns(20_000)), *turns(4001)]) is None
    assert due([*in_ram([Point(20_000, REPLY, 2), Point(19_000, TURN, 1)]), *turns(4000)]).length == 19_000
    assert due([*in_ram([Point(20_000, REPLY, 2)]), *turns(4000)]).length == 20_000


def test_what_a_crash_falls_back_on_and_the_last_user_turn_are_neither_thinned_nor_spent():
    line = [
        *in_ram(turns(130, 5000, 5010, 5015, 5020)),
        *turns(120),
        *turns(105, 110, role=Checkpoint.USER),
        *turns(100),
    ]
    assert [point.length for point in outgrown(line, among())] == [130, 105]
    assert [point.length for point in stale(line, among())] == [130, 105, 100]


def test_a_turn_that_was_rewritten_is_spent_but_never_thinned():
    line, old = turns(9000, 12_000), Point(9400, TURN, 9400)
    assert list(replaced_turns(line, among(Branch(9300, [old])))) == [old]
    for other in (old._replace(length=11_000), old._replace(role=PUT), old._replace(created=13_000)):
        assert list(replaced_turns(line, among(Branch(9300, [other])))) == []
    assert outgrown([*turns(13_000, 13_001, 13_002, 13_003), *line, *turns(8990)], among(Branch(9300, [old]))) == []


def test_only_the_first_to_go_on_from_a_prompt_is_its_next_turn():
    document, question = Point(1000, PUT, 1), turns(1100)
    assert has_taken_another_turn([*question, document], among())
    assert not has_taken_another_turn([*question, document], among(Branch(1000, [Point(1200, TURN, 2)])))
    assert not has_taken_another_turn([Point(1110, REPLY, 1110), *question, *turns(768)], among())


def test_a_checkpoint_that_another_prompt_put_behind_this_one_is_shared_before_that_prompt_arrives():
    assert not is_shared([*turns(3000), Point(2000, TURN, 2000)], 1, among())
    assert is_shared([*turns(3000), Point(2000, TURN, 3001)], 1, among())


def test_waypoints_are_further_apart_for_a_larger_state_or_tier_and_are_neither_thinned_nor_stale():
    line = [*turns(*range(16_000, 200_001, 16_000)), *turns(10_000, 11_000, role=BRANCH)]

    def waypoints(state_tokens, tier_tokens):
        marked = with_waypoints(line, state_tokens, tier_tokens, needs_durable=True)
        assert not any(point.is_waypoint for point in (*outgrown(marked, among()), *stale(marked, among())))
        return sorted(point.length // 1000 for point in marked if point.is_waypoint)

    assert waypoints(2000, 200_000) == [10, 48, 80, 112, 144, 176]
    assert waypoints(2000, 2_000_000) == [10, 112]
    assert waypoints(10_000, 200_000) == [64, 128, 192]
    assert [point.length for point in restarts(line, 10_000)] == [10_000]


def test_the_end_of_a_first_message_is_written_only_if_it_is_far_from_what_is():
    line = [*in_ram(turns(5632, 6000))]
    assert before_the_question([*line, *turns(100, role=BRANCH)], 2400).length == 5632
    assert before_the_question([*line, *turns(5000, role=BRANCH)], 2400) is None
    assert before_the_question([*line, *turns(5000, role=BRANCH)], 128).length == 5632
