"""An execution's life: invoking, waking, ending, cancelling and retrying it."""
