"""Apply a plan to TensorFlow and connect the step to Keras."""
