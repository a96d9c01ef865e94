"""Turn a graph that was traced for one device into one for many. Knows nothing of Keras."""
