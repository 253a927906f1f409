"""The forms in which arrays and options travel. The SDK and the service share this one definition."""
