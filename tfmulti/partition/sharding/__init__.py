"""Variables that are divided among the devices: their ops, and their shards' transfers."""
