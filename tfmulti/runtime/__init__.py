"""Apply a plan to TensorFlow and connect the engine to Keras."""
