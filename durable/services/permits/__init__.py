"""Limits that steps share."""
