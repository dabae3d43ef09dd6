"""The threads that claim executions, run them, and commit what they write."""
