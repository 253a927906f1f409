"""A request, the checks that turn it into a product, and the kinds of output that it can ask for."""
