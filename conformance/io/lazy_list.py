"""A sequence whose items are computed on each access, so that it does not hold them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")
NewItem = TypeVar("NewItem")


@dataclass(frozen=True)
class LazyList(Generic[Item]):
    """`length` items, each the value of `get_item` for its index."""

    length: int
    get_item: Callable[[int], Item]

    @staticmethod
    def from_items(*items: Item) -> "LazyList[Item]":
        return LazyList(len(items), items.__getitem__)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Item]:
        return map(self.get_item, range(self.length))

    def map(self, transform: Callable[[Item], NewItem]) -> "LazyList[NewItem]":
        return LazyList(self.length, lambda index: transform(self.get_item(index)))
