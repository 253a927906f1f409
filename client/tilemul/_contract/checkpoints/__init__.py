"""Reads one tensor or layer from a model's file. The SDK does so too, and then sends only that."""
