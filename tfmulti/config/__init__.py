"""Settings, from arguments, flags and variables. Imports no TensorFlow."""
