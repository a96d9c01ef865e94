"""One XLA program on several GPUs: compiled once, and run with its collectives inside."""
