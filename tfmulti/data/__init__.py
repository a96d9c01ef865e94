"""Sources, sharding and on-device maps."""
