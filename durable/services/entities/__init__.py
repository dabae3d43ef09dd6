"""Entities: giving calls their turns, and reading state."""
