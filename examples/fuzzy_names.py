"""Fuzzy matching on real names: the closest of WordNet's 147,000 words and names to some misspelt ones.

    python examples/fuzzy_names.py "abraham linkon" "missisipi river"

Needs scikit-learn, and WordNet from Debian's wordnet-base or in the folder that WORDNET_DIR names.
WordNet 3.0 is Copyright 2006 by Princeton University, and is used under the licence at the top of its files.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

import tilemul

folder = Path(os.environ.get("WORDNET_DIR", "/usr/share/wordnet"))
if not (folder / "index.noun").exists():
    sys.exit("this needs WordNet: install Debian's wordnet-base, or set WORDNET_DIR")
files = [folder / f"index.{part}" for part in ("noun", "verb", "adj", "adv")]
lines = [line for file in files for line in file.read_text().splitlines() if not line.startswith(" ")]
names = sorted({line.split()[0].replace("_", " ") for line in lines})
typed = sys.argv[1:] or ["abraham linkon", "missisipi river", "tyranosaurus", "ludwig van beethovan"]

trigrams = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), dtype=np.float32)
both = trigrams.fit_transform(names + typed)  # so that a trigram which no name has still counts
known, queries = both[: len(names)], both[len(names) :]

with tilemul.embedded() as tm:
    stored = tm.put(known)
    scores, ids = tm.topk(queries, stored.T, 3, threshold=0.4)
    start = time.perf_counter()
    pairs = tm.matmul(stored, stored.T, threshold=0.9, pairs="upper").tocoo()
    seconds = time.perf_counter() - start

best = (queries @ known.T).max(axis=1).toarray().ravel()  # SciPy's full product agrees
np.testing.assert_allclose(scores[:, 0], np.where(best >= 0.4, best, np.nan), rtol=1e-5)

for text, row, found in zip(typed, scores, ids, strict=True):
    matches = [f"{names[id]} {score:.2f}" for id, score in zip(found, row, strict=True) if id >= 0]
    print(f"{text}: {', '.join(matches) or 'no match'}")

print(
    f"\nOf {len(names):,} names, {pairs.nnz:,} pairs score 0.9 or more (found in {seconds:.1f} s), such as:"
)
for at in np.random.default_rng(0).choice(pairs.nnz, 5, replace=False):
    print(f"  {names[pairs.row[at]]} / {names[pairs.col[at]]} {pairs.data[at]:.2f}")
