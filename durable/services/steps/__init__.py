"""What a run stores: steps, waits and subscriptions."""
