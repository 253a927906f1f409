"""Writes the C of the routines that pack and unpack tiles."""
