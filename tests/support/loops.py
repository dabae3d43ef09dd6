"""Barriers for tests that run on an event loop."""

import asyncio

import sqlalchemy as sa

LOCK = sa.text("SELECT pg_advisory_xact_lock(7)")
_BLOCKED = "SELECT count(*) FROM pg_locks WHERE NOT granted"


async def until_blocked(sql):
    """Until some statement waits for a lock. It gets there only if the loop is free."""
    async with asyncio.timeout(20):
        while not sql(_BLOCKED):
            await asyncio.sleep(0)
