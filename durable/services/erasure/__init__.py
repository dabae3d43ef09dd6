"""Erasing a person's data: whose it is, where it lies, and removing it."""
