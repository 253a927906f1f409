"""The data folder: immutable files, and the SQLite database that names them."""
