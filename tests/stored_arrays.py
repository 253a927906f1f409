"""Zarr arrays in folders, written and read by `zarr` itself."""

from urllib.parse import unquote

import zarr


def save_zarr(path, values, **options):
    """Returns its location."""
    zarr.create_array(path, data=values, **options)
    return path.as_uri()


def read_zarr(location):
    return zarr.open_array(unquote(location.removeprefix("file://")), mode="r")[...]
