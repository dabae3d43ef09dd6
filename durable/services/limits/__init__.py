"""The one model of limits: figures, and the allowance that they leave.

A task's limits are enforced when it is claimed, in `runs/`. A shared limit is enforced when a step
begins, in `permits/`.
"""
