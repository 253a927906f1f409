"""The page at `/`. Its files are in `static/`, and are served as they stand."""
