"""Stored data: immutable contents, and the SQLite database that names them, in a data folder or in memory."""
