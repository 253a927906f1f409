"""Verifies a whole data folder, and repairs it: `tilemul check`."""
