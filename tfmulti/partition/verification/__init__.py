"""Checks of a finished program, which share no logic with the passes that made it."""
