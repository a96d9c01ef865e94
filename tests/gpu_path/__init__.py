"""TensorFlow's real GPU path over the null driver: placement, calls and memory, but no values."""
