"""PageRank by power iteration, and an eigensolve by SciPy, against one stored sparse graph.

    python examples/pagerank.py [graph.mtx]

The file is an adjacency matrix in Matrix Market form. Without one, a random graph with a few hubs is made.
"""

import sys

import numpy as np
import scipy.io
import scipy.sparse
from scipy.sparse.linalg import svds

import tilemul

DAMPING = 0.85

if len(sys.argv) > 1:
    links = scipy.sparse.csr_array(abs(scipy.io.mmread(sys.argv[1])), dtype=np.float64)
else:
    random, size, edges = np.random.default_rng(0), 100_000, 1_000_000
    ends = random.integers(0, size, edges), (size * random.random(edges) ** 3).astype(int)
    links = scipy.sparse.csr_array((np.ones(edges), ends), shape=(size, size))
weight_out = links.sum(axis=1)


def pagerank(graph):
    """`graph` is a SciPy matrix or a stored one: the code is the same."""
    rank = np.full(len(weight_out), 1 / len(weight_out))
    while True:
        followed = DAMPING * (
            np.divide(rank, weight_out, out=np.zeros_like(rank), where=weight_out > 0) @ graph
        )
        previous, rank = rank, followed + (1 - followed.sum()) / len(rank)
        if np.abs(rank - previous).sum() < 1e-12:
            return rank


with tilemul.local() as tm:
    stored = tm.put(links, name="links")
    rank = pagerank(stored)
    singular = svds(stored, k=2, return_singular_vectors=False)

np.testing.assert_allclose(rank, pagerank(links), atol=1e-11)
np.testing.assert_allclose(singular, svds(links, k=2, return_singular_vectors=False))
print(f"{links.shape[0]:,} nodes and {links.nnz:,} links; both results match SciPy's")
print("Highest ranks:", ", ".join(f"node {node} {rank[node]:.4f}" for node in np.argsort(-rank)[:5]))
print("Largest singular values:", ", ".join(f"{value:.2f}" for value in singular[::-1]))
