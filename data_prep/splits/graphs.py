"""Connected components of a graph whose nodes are row numbers."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def components(count: int, *pairs: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `count` nodes. Each array in `pairs` holds edges, as n × 2."""
    edges = np.concatenate([np.empty((0, 2), np.int64), *pairs])
    graph = coo_array((np.ones(len(edges), bool), edges.T), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def equal_pairs(values: np.ndarray) -> np.ndarray:
    """Return edges (n × 2) that connect all rows with the same value. Rows whose value is 0 are not connected."""
    rows = np.flatnonzero(values)
    _, firsts, inverse = np.unique(values[rows], return_index=True, return_inverse=True)
    pairs = np.stack([rows[firsts][inverse], rows], axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]
