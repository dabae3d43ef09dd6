"""What every worker does besides running handlers. Each chore fails apart from the others."""
