"""The folder that `tfmulti launch` puts first on PYTHONPATH. Nothing else may lie in it."""
