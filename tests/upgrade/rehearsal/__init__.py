"""An upgrade from the last release, under load. `app`, `seed` and `callers` run on that release."""
