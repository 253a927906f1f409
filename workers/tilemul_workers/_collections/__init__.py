"""Collections: rows that change, with ids and metadata."""
