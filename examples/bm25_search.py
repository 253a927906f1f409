"""BM25 search over real text: a reverse dictionary, which finds words by WordNet's 118,000 definitions.

    python examples/bm25_search.py "fear of spiders" "instrument that measures air pressure"

Needs scikit-learn, and WordNet from Debian's wordnet-base or in the folder that WORDNET_DIR names.
WordNet 3.0 is Copyright 2006 by Princeton University, and is used under the licence at the top of its files.
"""

import os
import sys
from pathlib import Path

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer

import tilemul

K1, B = 1.5, 0.75

folder = Path(os.environ.get("WORDNET_DIR", "/usr/share/wordnet"))
if not (folder / "data.noun").exists():
    sys.exit("this needs WordNet: install Debian's wordnet-base, or set WORDNET_DIR")
files = [folder / f"data.{part}" for part in ("noun", "verb", "adj", "adv")]
lines = [line for file in files for line in file.read_text().splitlines() if not line.startswith(" ")]
headwords = [line.split()[4].replace("_", " ") for line in lines]
definitions = [line.partition("|")[2].strip() for line in lines]
is_noun = np.array([line.split()[2] == "n" for line in lines])
asked = sys.argv[1:] or ["fear of spiders", "instrument that measures atmospheric pressure", "young swan"]

words = CountVectorizer(dtype=np.float32)
counts = scipy.sparse.coo_array(words.fit_transform(definitions))
lengths, holders = counts.sum(axis=1), np.bincount(counts.col)
idf = np.log1p((len(definitions) - holders + 0.5) / (holders + 0.5))
damping = K1 * (1 - B + B * lengths / lengths.mean())
weights = counts.copy()
weights.data = (idf[counts.col] * counts.data / (counts.data + damping[counts.row])).astype(np.float32)
queries = words.transform(asked)

with tilemul.embedded() as tm:
    scores, ids = tm.topk(queries, tm.put(weights).T, 3, allow=is_noun)

best = ((queries @ weights.T).toarray() * is_noun).max(axis=1)  # SciPy's full product agrees
np.testing.assert_allclose(np.nan_to_num(scores[:, 0]), best, rtol=1e-5)

print(f"The best nouns among {len(definitions):,} definitions")
for text, row, found in zip(asked, scores, ids, strict=True):
    print(f"\n{text}")
    for id, score in zip(found[found >= 0], row, strict=False):
        print(f"  {score:5.2f} {headwords[id]}: {definitions[id][:90]}")
