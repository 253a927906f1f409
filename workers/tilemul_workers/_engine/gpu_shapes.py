"""The sizes on which the CUDA kernels, their packed forms and their launches agree."""

THREADS = 256
"""In every block."""

STAGES = 3
"""Of depth that are on their way into shared memory. Three fit the smallest card that has `cp.async`."""

PANEL_LINES = 128
STAGE_DEPTH = 16
"""A float block multiplies two panels, this much depth at a time. Row-major lines are padded to it."""

FEW_ROWS = 4
"""That share one pass over the wide lines, where a float product has too few rows for a panel."""

FRAGMENT_LINES = 16
BLOCK_LINES = 256
BYTE_STAGE_DEPTH = 64
BYTE_BLOCK_ROWS = (16, 128)
"""An 8-bit block multiplies `BLOCK_LINES` wide lines by one of these numbers of rows."""

SORTED_SCORES = 2048
MOST_KEPT = 1024
"""The greatest k. A row's best are sorted in shared memory, with room for as many again."""
