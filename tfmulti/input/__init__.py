"""Epochs, the feed to the devices, and the division of the input among workers."""
