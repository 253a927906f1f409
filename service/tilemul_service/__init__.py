"""The Tilemul server. It is reached by HTTP and the `tilemul` command: no Python name here is public."""
