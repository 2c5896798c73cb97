from itertools import groupby

import pytest

from hvexport.runtime.bench import timing
from hvexport.runtime.bench.timing import Speedup, median_interval, summarize, time_interleaved
from hvexport.runtime.machine import Thermals, thermals


class Clock:
    def __init__(self):
        self.now, self.events = 0.0, []

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.events.append("pause")

    def call(self, name, ms, cold=10):
        """Takes `ms`, or `cold` times that when the caches are cold."""

        def run():
            self.now += ms / 1e3 * (1 if self.events[-1:] == [name] else cold)
            self.events.append(name)

        return run


def test_a_race_interleaves_pauses_warms_up_and_keeps_to_its_time(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    found = time_interleaved({"a": clock.call("a", 2), "b": clock.call("b", 5)}, seconds=4)
    assert (found["a"].p99_ms, found["b"].p99_ms) == pytest.approx((2, 5))
    turns = [name for name, _ in groupby(clock.events)][2:]
    assert turns[:8] == ["pause", "a", "pause", "b", "pause", "b", "pause", "a"]
    assert 4 <= clock.now < 4.6


@pytest.mark.parametrize(("ms", "calls"), [(20, 3), (70, 2), (150, 1)])
def test_a_slow_model_gets_fewer_calls_but_none_with_cold_caches(monkeypatch, ms, calls):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    found = time_interleaved({"a": clock.call("a", ms, 1.5), "b": clock.call("b", 1)}, 0)["a"]
    assert (found.runs, found.p99_ms) == (6 * calls, pytest.approx(ms))


@pytest.mark.parametrize(("count", "ranks"), [(3, (1, 3)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15))])
def test_the_median_interval_is_the_sign_tests(count, ranks):
    assert median_interval(range(1, count + 1)) == ranks


def test_drift_is_noise_yet_cancels_between_contenders():
    drift = [10, 14, 9, 13, 10, 15]
    first, second = (summarize([[ms * factor] for ms in drift]) for factor in (1, 1.05))
    assert first.noisy
    assert is_faster(first, second)
    assert not is_faster(first, summarize([[ms] for ms in reversed(drift)]))


def test_thermals_where_the_system_shows_them(tmp_path):
    assert thermals(tmp_path) == Thermals(None, None)
    for name, value in {
        "class/thermal/thermal_zone0/temp": 41000,
        "class/thermal/thermal_zone1/temp": 78500,
        "devices/system/cpu/cpu0/thermal_throttle/core_throttle_count": 3,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert thermals(tmp_path) == Thermals(78.5, 3)


def is_faster(own, other):
    return Speedup.of(own, other).is_clear
