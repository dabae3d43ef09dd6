"""What every statement is built from, and how it runs in a caller's transaction."""
