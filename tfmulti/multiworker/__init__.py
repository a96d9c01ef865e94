"""Heartbeats, messages and agreement between workers."""
