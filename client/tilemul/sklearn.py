"""Stand-ins for scikit-learn's two neighbour transformers. They need the `sklearn` extra.

graph = tilemul.sklearn.KNeighborsTransformer(n_neighbors=15, metric="cosine").fit_transform(x)
"""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

try:
    import scipy.sparse
    import sklearn
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, check_scalar, validate_data
except ImportError as error:
    raise ImportError(
        "tilemul.sklearn needs scikit-learn 1.6 or later, which the extra `sklearn` installs", name=error.name
    ) from error

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._sdk.client import Client
from tilemul._sdk.embedded import Embedded
from tilemul._sdk.neighbours import Index, Neighbours

__all__ = ["KNeighborsTransformer", "RadiusNeighborsTransformer"]


def _check_choice(name: str, value: object, *choices: str) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InvalidRequestError(f"{name} must be {' or '.join(map(repr, choices))}, not {repr(value)[:40]}")


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """What the two transformers share: fitting, checking input, and the form of a graph."""

    mode: str
    metric: str
    p: float | None
    metric_params: dict[str, Any] | None
    client: Client | None
    _FLOATS: ClassVar = [np.float64, np.float32]

    def fit(self, X: Any, y: object = None) -> Self:
        """Store the samples, and delete those of an earlier fit."""
        _check_choice("mode", self.mode, "distance", "connectivity")
        metric = self._effective_metric()
        if not isinstance(self.client, Client | None):
            raise InvalidRequestError(
                f"client must be a tilemul.Client or tilemul.embedded(), not {type(self.client).__name__}"
            )
        self._checked_extent(None)
        samples = self._checked(X, reset=True)
        self._index = Index(samples, metric, self.client)
        self.effective_metric_ = metric
        self.n_samples_fit_ = self._n_features_out = samples.shape[0]
        return self

    def transform(self, X: Any) -> Any:
        """A sparse graph with a row for each row of `X`, nearest first, and a column for each sample."""
        check_is_fitted(self)
        return self._transformed(self._checked(X, reset=False))

    def fit_transform(self, X: Any, y: object = None) -> Any:
        """As `fit(X).transform(X)`, but `X` is sent once."""
        return self.fit(X)._transformed(None)

    def _transformed(self, queries: Any) -> Any:
        raise NotImplementedError

    def _checked_extent(self, given: Any) -> Any:
        """The number of neighbours or the radius: the given one, or else the transformer's own."""
        raise NotImplementedError

    def _effective_metric(self) -> str:
        """`euclidean` or `cosine`, under any of scikit-learn's names for them."""
        _check_choice("metric", self.metric, "euclidean", "cosine", "minkowski", "l2")
        parameters = {"p": self.p, **(self.metric_params or {})}
        if parameters.keys() != {"p"} or (self.metric == "minkowski" and parameters["p"] != 2):
            raise InvalidRequestError(f"the metric takes only p=2, the Euclidean distance, not {parameters}")
        return "cosine" if self.metric == "cosine" else "euclidean"

    def _checked(self, X: Any, *, reset: bool) -> Any:
        return validate_data(self, X, accept_sparse="csr", dtype=self._FLOATS, reset=reset)

    def _queries(self, X: Any) -> Any:
        check_is_fitted(self)
        return None if X is None else self._checked(X, reset=False)

    def _graph(self, found: Neighbours, mode: str) -> Any:
        _check_choice("mode", mode, "distance", "connectivity")
        wants_array = sklearn.get_config().get("sparse_interface") == "sparray"
        values = found.distances if mode == "distance" else np.ones(len(found.indices))
        shape = len(found.indptr) - 1, self.n_samples_fit_
        index_type = scipy.sparse.get_index_dtype(maxval=max(len(values), *shape))
        parts = values, found.indices.astype(index_type), found.indptr.astype(index_type)
        return (scipy.sparse.csr_array if wants_array else scipy.sparse.csr_matrix)(parts, shape=shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """An embedded client cannot leave its process, so the copy runs on the default one."""
        return {**super().__getstate__(), **({"client": None} if isinstance(self.client, Embedded) else {})}


class KNeighborsTransformer(_Transformer):
    """The graph of each sample's exact nearest neighbours.

    `metric` is `euclidean` or `cosine`, which is a distance. As in scikit-learn, a row has `n_neighbors + 1`
    entries in `distance` mode, since a sample is its own nearest neighbour. It runs in this process unless
    `client` is given. `algorithm`, `leaf_size` and `n_jobs` change nothing.
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "euclidean",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Client | None = None,
    ) -> None:
        self.mode, self.n_neighbors, self.metric, self.client = mode, n_neighbors, metric, client
        self.p, self.metric_params = p, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Distances and indices, nearest first. Without `X`, each sample's neighbours other than itself."""
        k = self._checked_extent(n_neighbors)
        found = self._nearest(self._queries(X), k, skip_self=X is None)
        indices = found.indices.reshape(-1, k)
        return (found.distances.reshape(-1, k), indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """What `kneighbors` finds, as a sparse graph."""
        k = self._checked_extent(n_neighbors)
        return self._graph(self._nearest(self._queries(X), k, skip_self=X is None), mode)

    def _transformed(self, queries: Any) -> Any:
        k = self._checked_extent(None) + (self.mode == "distance")
        return self._graph(self._nearest(queries, k, skip_self=False), self.mode)

    def _checked_extent(self, given: Any) -> int:
        return int(
            check_scalar(self.n_neighbors if given is None else given, "n_neighbors", Integral, min_val=1)
        )

    def _nearest(self, queries: Any, k: int, *, skip_self: bool) -> Neighbours:
        if k + skip_self > self.n_samples_fit_:
            raise InvalidRequestError(
                f"Expected n_neighbors {'<' if skip_self else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}"
            )
        return self._index.nearest(queries, k, skip_self=skip_self)


class RadiusNeighborsTransformer(_Transformer):
    """The graph of all samples within `radius`, which includes those exactly at it.

    The other parameters are as for `KNeighborsTransformer`.
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "euclidean",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Client | None = None,
    ) -> None:
        self.mode, self.radius, self.metric, self.client = mode, radius, metric, client
        self.p, self.metric_params = p, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Distances and indices, an array a row, always sorted. Without `X`, no sample finds itself."""
        found = self._within(X, radius)
        indices = _rows(found.indices, found.indptr)
        return (_rows(found.distances, found.indptr), indices) if return_distance else indices

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """What `radius_neighbors` finds, as a sparse graph."""
        return self._graph(self._within(X, radius), mode)

    def _transformed(self, queries: Any) -> Any:
        return self._graph(
            self._index.within(queries, self._checked_extent(None), skip_self=False), self.mode
        )

    def _checked_extent(self, given: Any) -> float:
        radius = float(check_scalar(self.radius if given is None else given, "radius", Real, min_val=0))
        if np.isnan(radius):
            raise InvalidRequestError("radius is NaN; give a distance from 0 up")
        return radius

    def _within(self, X: Any, radius: float | None) -> Neighbours:
        queries = self._queries(X)
        return self._index.within(queries, self._checked_extent(radius), skip_self=X is None)


def _rows(values: Array, indptr: Array) -> Array:
    return np.fromiter(np.split(values, indptr[1:-1]), object, len(indptr) - 1)
