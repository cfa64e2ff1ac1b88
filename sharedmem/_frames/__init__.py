"""Frames of cameras and decoders, and their conversion into a model's input."""
