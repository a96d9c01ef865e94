"""Preprocessing that runs on the devices: `map_on_device` and `offload`."""
