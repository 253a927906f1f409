"""What the scheduler counts, by the names that `/metrics` shows."""

MEANINGS = {
    "plans": "Plans made for products that ran.",
    "replays": "Products that found their plan prepared.",
    "merges": "Batches: passes that served several products or searches.",
    "merged_products": "Products and searches in those batches.",
    "failed_merges": "Batches that fell apart.",
    "headed_shards": "Shards that were given PCA prefixes, so that searches read less of them.",
    "retries": "Tiles run again after a lost worker or shard.",
    "gpu_products": "Plans that ran on a GPU.",
    "gpu_fallbacks": "Products that went to the CPU after a GPU failed.",
}

Counters = dict[str, int]
"""A count for each of `MEANINGS`. Any thread may add to them: Python does not switch threads within `+=`."""
