"""How the SDK moves bytes. Nothing here knows what a matrix is."""
