"""Start and watch processes. Imports no TensorFlow."""
