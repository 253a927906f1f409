"""What happens to a product's sums: the epilogue, masks, and the kinds of output."""
