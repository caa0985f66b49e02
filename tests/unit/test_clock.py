"""Stamps, whatever the wall clock does."""

import time

from kvstore.format.clock import Clock

HOUR = 3600 * 10**9


def test_stamps_go_on_and_ages_stay_true_when_the_wall_clock_steps_back(monkeypatch):
    wall, clock = [5 * HOUR], Clock()
    monkeypatch.setattr(time, "time_ns", lambda: wall[0])
    before = clock.stamps(3)
    wall[0] -= HOUR
    after = clock.now()
    wall[0] += 10**9
    assert before[-1] < after == clock.now() - 10**9
    assert round(clock.unix_seconds(after)) == 4 * 3600


def test_it_resumes_after_a_store_from_the_future():
    clock, future = Clock(), time.time_ns() + HOUR
    clock.resume_after(future)
    assert clock.now() > future
