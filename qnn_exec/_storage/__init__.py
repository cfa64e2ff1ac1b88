"""Bytes on disk: reading files that may change, atomic writes, and the cache."""
