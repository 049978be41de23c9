"""Groups the results of a model that has too many samples to show each."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from conformance.results import Result

_MAX_LISTED_SAMPLES = 10
_EXAMPLES_PER_KIND = 2


def group_data_sets(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Return the results of each model with over `_MAX_LISTED_SAMPLES` samples, by its label."""
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    for result in results:
        key = (result.gate, result.case, result.signature, *result.sizes.items())
        groups[key].append(result)
    sample_counts = {key: len({result.sample for result in group}) for key, group in groups.items()}
    return {
        f"{replace(groups[key][0], sample=0).label} ({count:,} samples)": groups[key]
        for key, count in sample_counts.items()
        if count > _MAX_LISTED_SAMPLES
    }


def index_data_set_labels(results: Iterable[Result]) -> dict[int, str]:
    """Return the label of each result's data set, if it has one, by `id(result)`."""
    return {
        id(result): label for label, group in group_data_sets(results).items() for result in group
    }


def select_example_failures(failures: Iterable[Result], results: Sequence[Result]) -> list[Result]:
    """Return `failures`, with only the first few of each kind from each data set in `results`."""
    label_by_id = index_data_set_labels(results)
    kind_counts: Counter[Hashable] = Counter()
    examples = []
    for result in failures:
        label = label_by_id.get(id(result))
        kind = (label, result.column, result.status, result.stage, result.expected)
        kind_counts[kind] += 1
        if label is None or kind_counts[kind] <= _EXAMPLES_PER_KIND:
            examples.append(result)
    return examples
