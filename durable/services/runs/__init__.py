"""A worker's hold on an execution, from its claim to its settlement."""
