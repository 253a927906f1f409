"""Runs one tile on one device. It knows arrays, and nothing of plans, caches or nodes."""
