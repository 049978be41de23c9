from hypothesis import given
from hypothesis import strategies as st

from conformance.delta_debugging import find_failing_groups, minimize_failing

ITEMS = list(range(30))
item_sets = st.sets(st.sampled_from(ITEMS), min_size=1, max_size=4)


@given(item_sets)
def test_minimization_finds_jointly_failing_items(required_items):
    assert minimize_failing(ITEMS, lambda subset: required_items <= set(subset)) == sorted(
        required_items
    )


@given(item_sets)
def test_group_search_finds_every_failing_item(culprits):
    groups = find_failing_groups(
        ITEMS, lambda subset: bool(culprits & set(subset)), lambda n: n % 3, 8
    )
    assert sorted(groups) == [[item] for item in sorted(culprits)]


@given(st.integers(0, 1000))
def test_minimized_result_fails_with_non_monotonic_predicate(salt):
    def fails(subset):
        return subset == ITEMS or hash((salt, *subset)) % 3 == 0

    assert fails(minimize_failing(ITEMS, fails))
