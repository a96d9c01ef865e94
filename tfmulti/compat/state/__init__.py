"""Variables with a copy or a shard on each device."""
