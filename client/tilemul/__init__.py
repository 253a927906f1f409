"""The Tilemul SDK."""
