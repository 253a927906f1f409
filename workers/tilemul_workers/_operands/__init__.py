"""The kinds of matrix that can be multiplied, behind one protocol: `side.Side`."""
