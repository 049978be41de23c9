"""A cache of a gate's samples that spills to disk, so that memory does not grow with them."""

import itertools
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from conformance.runner.providers import SampleProvider
from conformance.runner.sample import Sample
from conformance.session.built_case import BuiltCase
from conformance.toolchains.machine import Once

_MAX_MEMORY_BYTES = 8 << 20
# However large they are, so that a gate of few samples writes no file.
_MIN_SAMPLES_IN_MEMORY = 2
# A sample's noise refers to these, and they cannot be copied.
_SHARED_TYPES = (BuiltCase, type(threading.Lock()))


class SampleCache:
    """Computes each of its samples once, and keeps it in memory or in a scratch directory."""

    def __init__(self, create_directory: Callable[[], Path]) -> None:
        self._get_directory = Once(create_directory)
        self._sample_indices = itertools.count()
        self._byte_count = 0

    def add(self, provider: SampleProvider) -> SampleProvider:
        """Return a provider that calls `provider` once, and repeats its sample or its error."""
        return _CacheEntry(lambda: self._store(provider.get_sample()))

    def add_sample(self, sample: Sample) -> SampleProvider:
        read_sample = self._store(sample)
        return _CacheEntry(lambda: read_sample)

    def _store(self, sample: Sample) -> Callable[[], Sample]:
        index = next(self._sample_indices)
        arrays = (*sample.inputs.values(), *sample.expected.values())
        self._byte_count += sum(array.nbytes for array in arrays)
        if index < _MIN_SAMPLES_IN_MEMORY or self._byte_count <= _MAX_MEMORY_BYTES:
            return lambda: sample
        return _SampleFile(self._get_directory() / f"{index}.pickle", sample).read


class _CacheEntry:
    def __init__(self, store: Callable[[], Callable[[], Sample]]) -> None:
        self._get_reader = Once(store)

    def get_sample(self) -> Sample:
        return self._get_reader()()


class _SampleFile:
    """A sample on disk. Its objects of `_SHARED_TYPES` stay in memory."""

    def __init__(self, path: Path, sample: Sample) -> None:
        self._path = path
        with path.open("wb") as file:
            pickler = _Pickler(file)
            pickler.dump(sample)
        self._shared_objects = pickler.shared_objects

    def read(self) -> Sample:
        with self._path.open("rb") as file:
            sample: Sample = _Unpickler(file, self._shared_objects).load()
        return sample


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared_objects: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, _SHARED_TYPES):
            return None
        self.shared_objects.append(value)
        return len(self.shared_objects) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, shared_objects: list[object]) -> None:
        super().__init__(file)
        self._shared_objects = shared_objects

    def persistent_load(self, index: int) -> object:
        return self._shared_objects[index]
