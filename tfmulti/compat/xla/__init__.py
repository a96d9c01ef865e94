"""What TensorFlow does not offer for running one XLA program on several GPUs."""
