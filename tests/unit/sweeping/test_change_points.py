"""The change-point search, on injected steps, windows and periodic faults."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.sweeping.change_points import ChangePointSearch
from conformance.sweeping.sizes import build_coarse_grid

SIZES = range(1, 4097)
GRID = [SIZES[index] for index in build_coarse_grid(SIZES)]
sizes = st.integers(2, 4096)


def run_search(fails, budget=256, is_buildable=lambda size: True):
    probed = []

    def probe(indices):
        probed.extend(indices)
        return {
            index: {"verdict": fails(SIZES[index])}
            for index in indices
            if is_buildable(SIZES[index])
        }

    search = ChangePointSearch(len(SIZES), probe, budget=budget)
    search.run_search(build_coarse_grid(SIZES))
    assert len(probed) == len(set(probed)) <= budget
    return search


def list_edges(search):
    return [(SIZES[change.below], SIZES[change.above]) for change in search.list_changes()]


def test_grid_has_powers_of_two_neighbors_and_even_steps():
    assert {2**k + offset for k in range(1, 12) for offset in (-1, 0, 1)} <= set(GRID)
    assert max(b - a for a, b in itertools.pairwise(sorted(GRID))) <= 4096 / 16


@given(sizes)
def test_search_locates_step_with_few_probes(first):
    search = run_search(lambda size: size >= first)
    assert list_edges(search) == [(first - 1, first)]
    assert len(search.readings) <= len(GRID) + 8
    assert not search.is_budget_exhausted


@given(sizes, sizes)
def test_search_finds_window_only_if_grid_intersects_it(a, b):
    low, high = sorted((a, b))
    expected = [(low - 1, low), (high, high + 1)][: 1 if high == 4096 else 2]
    is_touched = any(low <= size <= high for size in GRID)
    assert list_edges(run_search(lambda size: low <= size <= high)) == (
        expected if is_touched else []
    )


@given(st.sampled_from([2, 3, 4, 8]), st.data())
def test_search_reports_periodic_fault_as_one_pattern(period, data):
    residue = data.draw(st.sampled_from([0, 1, period - 1]))
    search = run_search(lambda size: size % period == residue)
    (pattern,) = search.list_patterns()
    assert pattern.period == period
    assert [SIZES[index] % period for index, fails in pattern.readings.items() if fails] == [
        residue
    ]
    assert list_edges(search) == []
    assert len(search.readings) <= len(GRID) + 3 * period


@settings(max_examples=40)
@given(st.integers(10, 900))
def test_search_locates_start_of_parity_pattern(start):
    first = start | 1
    search = run_search(lambda size: size >= first and size % 2 == 1)
    assert list_edges(search) == [(first - 1, first)]
    assert [(SIZES[p.first], p.period) for p in search.list_patterns()] == [(first, 2)]


def test_search_finds_no_period_in_powers_of_two():
    search = run_search(lambda size: size in (16, 32, 64, 128, 256, 512))
    assert search.list_patterns() == []
    assert len(list_edges(search)) == 12


@given(st.sets(sizes, max_size=8), st.integers(2, 200))
def test_search_is_sound_for_any_budget(flips, budget):
    def fails(size):
        return sum(size >= flip for flip in flips) % 2

    search = run_search(fails, budget)
    for change in search.list_changes():
        assert fails(SIZES[change.below]) != fails(SIZES[change.above])
        assert change.is_exact == (change.above - change.below == 1)
        assert change.is_exact or search.is_budget_exhausted
    for pattern in search.list_patterns():
        pattern_indices = [
            index for index in search.readings if pattern.first <= index <= pattern.last
        ]
        assert all(
            pattern.readings[index % pattern.period] == fails(SIZES[index])
            for index in pattern_indices
        )


@given(sizes)
def test_search_locates_step_with_small_budget(first):
    assert list_edges(run_search(lambda size: size >= first, budget=20)) == [(first - 1, first)]


@given(st.integers(2, 1023))
def test_search_skips_unbuildable_sizes(quarter):
    first = 4 * quarter
    search = run_search(lambda size: size >= first, is_buildable=lambda size: size % 4 == 0)
    assert list_edges(search) == [(first - 4, first)]


def test_search_reports_no_change_at_end_of_buildable_sizes():
    assert list_edges(run_search(lambda size: False, is_buildable=lambda size: size < 1000)) == []
