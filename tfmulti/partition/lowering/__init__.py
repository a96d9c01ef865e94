"""From tensors with layouts to a function that runs: collectives, order, XLA and emission."""
