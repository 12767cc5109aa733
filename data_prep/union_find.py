"""Joining rows into units, directly or through other rows."""


class UnionFind:
    def __init__(self, count: int) -> None:
        self._parent, self._size = list(range(count)), [1] * count

    def root(self, row: int) -> int:
        """The first row of the unit."""
        parent = self._parent
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    def join(self, first: int, second: int, largest: float = float("inf")) -> None:
        """Join the units of two rows, unless that would make one of over `largest` rows."""
        first, second = self.root(first), self.root(second)
        if first > second:
            first, second = second, first
        if first != second and self._size[first] + self._size[second] <= largest:
            self._parent[second] = first
            self._size[first] += self._size[second]
