"""Seeded sparse matrices, such as solvers and graph programs have."""

import numpy as np
import scipy.sparse


def poisson(side: int, *, varied: bool = False) -> scipy.sparse.csr_array:
    """The five-point stencil on a square grid. `varied` gives each entry a coefficient of its own."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    matrix = scipy.sparse.kronsum(line, line, format="csr")
    if varied:
        matrix.data *= np.random.default_rng(0).uniform(0.5, 1.5, matrix.nnz)
    return matrix


def power_law(nodes: int, edges: int) -> scipy.sparse.csr_array:
    """A weighted graph whose degrees, in and out, follow a power law of exponent 2.2. Nodes are shuffled."""
    random = np.random.default_rng(0)
    ends = [
        random.permutation(np.arange(nodes, dtype=np.int32))[(nodes * random.random(edges) ** 6).astype(int)]
        for _ in range(2)
    ]
    return scipy.sparse.csr_array((random.random(edges), ends), (nodes, nodes))
