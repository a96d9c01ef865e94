"""`split_model`: different layers on different devices."""
