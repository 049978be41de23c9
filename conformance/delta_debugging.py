"""Delta debugging: reduces a failing sequence to a small failing subsequence. No I/O."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_MAX_ITEMS_FOR_LINEAR_PASS = 32


def find_shortest_failing_prefix(items: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Return the shortest failing prefix of `items`, by binary search.

    `items` must fail. The result also fails, and passes without its last item.
    """
    passing_length = 0
    failing_length = len(items)
    while failing_length - passing_length > 1:
        middle = (passing_length + failing_length) // 2
        if fails(list(items[:middle])):
            failing_length = middle
        else:
            passing_length = middle
    return list(items[:failing_length])


def minimize_failing(items: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Return a small failing subsequence of `items`, which must fail.

    Trim the end and then the start by binary search, then try to remove each remaining item. The
    result is known to fail, even if failure is not monotonic.
    """
    prefix = find_shortest_failing_prefix(items, fails)
    minimized = find_shortest_failing_prefix(prefix[::-1], lambda tail: fails(tail[::-1]))[::-1]
    if len(minimized) > _MAX_ITEMS_FOR_LINEAR_PASS:
        return minimized
    for item in minimized[::-1]:
        remaining = [other for other in minimized if other != item]
        if remaining and fails(remaining):
            minimized = remaining
    return minimized


def find_failing_groups(
    items: Sequence[T],
    fails: Callable[[list[T]], bool],
    get_kind: Callable[[T], object],
    max_searches: int,
) -> list[list[T]]:
    """Return small groups of `items` that each fail independently.

    Stop when the remaining items pass, or after `max_searches` searches.
    """
    groups: list[list[T]] = []
    remaining = list(items)
    for _ in range(max_searches):
        if not remaining or not fails(remaining):
            break
        group = minimize_failing(remaining, fails)
        groups.append(group)
        if len(group) == 1:
            # Ops of one kind often fail together, and testing each costs less than a search.
            similar_items = [
                item
                for item in remaining
                if item != group[0] and get_kind(item) == get_kind(group[0])
            ]
            groups += [[item] for item in similar_items if fails([item])]
        remaining = [
            item for item in remaining if not any(item in failing_group for failing_group in groups)
        ]
    return groups
