"""GPUs, claims and clusters. Imports no TensorFlow."""
