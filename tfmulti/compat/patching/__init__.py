"""Every patch of Keras and TensorFlow. `table.py` has the table of them."""
