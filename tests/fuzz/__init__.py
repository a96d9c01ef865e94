"""Random stateful programs, run by `tfmulti.step` and on one device. See `make fuzz`."""
