"""The step: feed, shares, losses, gradients, batch norm, seeds and saving."""
