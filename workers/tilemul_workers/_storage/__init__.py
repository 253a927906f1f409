"""Data that stays where it lies: files and objects, the formats in them, and Zarr results."""
