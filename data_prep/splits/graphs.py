"""Rows that are linked to each other, directly or through other rows."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def components(count: int, *pairs: np.ndarray) -> np.ndarray:
    """For each of `count` rows, the number of its connected component. `pairs` are edges, n × 2 each."""
    edges = np.concatenate([np.empty((0, 2), np.int64), *pairs])
    graph = coo_array((np.ones(len(edges), bool), edges.T), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def equal_pairs(values: np.ndarray) -> np.ndarray:
    """Pairs that link all the rows of each value other than 0."""
    rows = np.flatnonzero(values)
    _, firsts, inverse = np.unique(values[rows], return_index=True, return_inverse=True)
    pairs = np.stack([rows[firsts][inverse], rows], axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]
