"""The routes, and the application that joins them."""
