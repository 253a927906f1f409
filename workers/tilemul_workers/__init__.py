"""The engine that multiplies tiles, and the Ray actor around it. No Python name here is public."""
