"""Qualcomm's libraries, through cffi."""
