"""Every use of a private Keras or TensorFlow name, and the table of patches."""
