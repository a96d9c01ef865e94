"""Traced graphs and functions, from the inside."""
