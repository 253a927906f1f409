"""Keywords, fusing, groups and pages in plain Python, over a model's rows."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np


def by_keywords(texts, query):
    """Each id whose text has a word of the query, with its float32 score, best first."""
    rows = {id: Counter(text.split()) for id, text in texts.items()}
    total, repeats = sum(row.total() for row in rows.values()), Counter(query.split())
    holding = {word: [id for id, row in rows.items() if word in row] for word in repeats}
    scores = {}
    for word, ids in sorted(holding.items(), key=lambda item: len(item[1])):
        weight = np.float32(repeats[word] * math.log(1 + (len(rows) - len(ids) + 0.5) / (len(ids) + 0.5)))
        counts, lengths = np.float32([[rows[id][word] for id in ids], [rows[id].total() for id in ids]])
        norms = 1.2 * 0.25 + 1.2 * 0.75 * len(rows) / max(total, 1) * lengths
        for id, part in zip(ids, weight * (counts / (counts + norms)), strict=True):
            scores[id] = scores.get(id, 0) + part
    return sorted(((id, scores[id]) for id in rows if id in scores), key=lambda hit: -hit[1])


def fused(lists, depth, order):
    scores = Counter()
    for ranking in lists:
        for rank, (id, _) in enumerate(ranking[:depth], 1):
            scores[id] += Fraction(1, 60 + rank)
    return [
        (id, float(scores[id]))
        for id in sorted(filter(scores.__contains__, order), key=lambda id: -scores[id])
    ]


def page(lists, order, values, k, offset=0, group_size=1):
    """The hits, from one whole ranking or two. `values` has each id's group, or is None."""
    depth = max(100, (offset + k) * group_size)
    while True:
        ranking, groups = lists[0] if len(lists) == 1 else fused(lists, depth, order), {}
        for id, score in ranking:
            groups.setdefault(values[id] if values else id, []).append((id, score))
        existing = len({values[id] for id in order}) if values else 0
        if len(lists) == 1 or len(groups) >= min(offset + k, existing) or depth >= max(map(len, lists)):
            return [hit for rows in list(groups.values())[offset : offset + k] for hit in rows[:group_size]]
        depth *= 2
