"""A request, and the checks that turn it into a product."""
