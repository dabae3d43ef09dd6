"""Schedules: those made at run time, those that tasks declare, and entities' timers."""
