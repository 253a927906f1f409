"""From a checked product to a plan: its kernel, shards, tiles and nodes. Nothing here changes any state."""
