"""From checked operands to a result: validate, plan, prepare shards, run tiles. Nothing here knows HTTP."""
