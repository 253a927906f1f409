"""A small IR for the address arithmetic of gathers and scatters, and the passes that simplify it."""
