"""Shared memory as users hold it, and the pool's settings."""
