"""The functions that Keras's loops call, and `tfmulti.step`."""
