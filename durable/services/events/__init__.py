"""Emitting events, delivering them, and reading them."""
