from importlib.util import find_spec

# It needs a newer pydantic than the lowest that durable supports.
collect_ignore_glob = [] if find_spec("pydantic_ai") else ["test_*.py"]
