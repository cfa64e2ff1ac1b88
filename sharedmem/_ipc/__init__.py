"""Passing memory to other processes."""
