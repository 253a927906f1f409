"""What selecting must give: a plain mask and a stable sort of the full product."""

import numpy as np
import scipy.sparse

from tests.workers.tiles import bits


def unrounded(client, a, b, options):
    """The scores as they are ranked, and as they are returned."""
    kept = {name: value for name, value in options.items() if name in ("metric", "bias", "scale", "kernel")}
    final = client.matmul(a, b, **kept)
    sums_are_integers = (
        a.dtype.kind in "iub" and b.dtype.kind in "iub" and options.get("metric") != "euclidean"
    )
    if final.dtype.kind in "iu":
        return final, final
    ranked = "float64" if sums_are_integers or final.itemsize == 8 else "float32"
    return client.matmul(a, b, out_dtype=ranked, **kept), final


def candidates(scores, options):
    rows, columns = np.indices(scores.shape)
    kept = {"all": rows >= 0, "off_diagonal": rows != columns, "upper": columns > rows}[
        options.get("pairs", "all")
    ]
    if "allow" in options:
        kept &= options["allow"]
    if "exclude" in options:
        entries = options["exclude"].tocoo()
        counts = entries.data if entries.dtype == bool else slice(None)
        kept[entries.row[counts], entries.col[counts]] = False
    if "threshold" in options:
        kept &= scores >= options["threshold"] if is_largest(options) else scores <= options["threshold"]
    return kept


def is_largest(options):
    return options.get("largest", options.get("metric") != "euclidean")


def assert_selects(found, scores, final, kept, options):
    """`kept` are the candidates."""
    if "top_k" in options:
        keys = scores.astype(np.float64 if scores.dtype.kind == "f" else np.int64) * (
            -1 if is_largest(options) else 1
        )
        order = np.lexsort((keys, ~kept))[:, : options["top_k"]]
        real = np.take_along_axis(kept, order, 1)
        if not options.get("sparse_result"):
            values = np.where(
                real,
                np.take_along_axis(final, order, 1),
                final.dtype.type(np.nan if scores.dtype.kind == "f" else 0),
            )
            assert found[1].tolist() == np.where(real, order, -1).tolist()
            assert (found[0].dtype, bits(found[0])) == (final.dtype, bits(values))
            return
        kept = np.zeros_like(kept)
        np.put_along_axis(kept, order, real, 1)
    assert (type(found), found.shape) == (scipy.sparse.csr_array, scores.shape)
    assert found.indptr.tolist() == [0, *kept.sum(axis=1).cumsum()]
    assert np.array_equal(found.indices, np.nonzero(kept)[1])
    assert bits(found.data) == bits(final[kept].astype(found.dtype))  # SciPy has no 16-bit floats
