"""`tfmulti bench`: how a script scales with more devices."""
