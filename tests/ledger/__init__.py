"""What the state machine in tests/services/executions/test_ledger.py runs."""
