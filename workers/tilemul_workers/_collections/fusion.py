"""Reciprocal rank fusion of a query's two lists."""

import numpy as np

from tilemul._contract.dtypes import Array

LEAST_DEPTH = 100  # of each list
_RANK_OFFSET = 60


def fused(one: Array, other: Array) -> tuple[Array, Array]:
    """Scores each row of two lists by the sum of 1 / (60 + its rank). Ties go to the earlier position.

    The lists and the result have a row for each query, best first, and positions padded with -1.
    """
    positions = np.concatenate([one, other], axis=1)
    rows, order = np.arange(len(positions))[:, None], positions.argsort(axis=1)
    positions = positions[rows, order]
    ranks = order - (order >= one.shape[1]) * one.shape[1] + (_RANK_OFFSET + 1.0)
    scores, left, right = 1 / ranks, ranks[:, :-1], ranks[:, 1:]
    is_in_both = positions[:, :-1] == positions[:, 1:]
    # With one rounding, equal sums tie.
    np.copyto(scores[:, :-1], (left + right) / (left * right), where=is_in_both)
    positions[:, 1:][is_in_both] = -1
    scores[positions < 0] = 0
    order = (-scores).argsort(axis=1, kind="stable")
    return scores[rows, order], positions[rows, order]
