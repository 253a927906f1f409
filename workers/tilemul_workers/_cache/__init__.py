"""The prepacked cache: which shards each node holds, and how they are packed."""
