"""The shapes of a step's tensors, which may be known only when it runs."""
