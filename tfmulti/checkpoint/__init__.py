"""Atomic saves, and backups that resume a run."""
