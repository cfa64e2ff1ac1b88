"""Loaded models, and running them."""
