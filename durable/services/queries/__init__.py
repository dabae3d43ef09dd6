"""Reading, for people and for tools. Nothing here writes."""
