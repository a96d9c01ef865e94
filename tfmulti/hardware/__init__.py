"""Cards, claims and clusters. Imports no TensorFlow."""
