"""`tfmulti doctor`: can this machine use all its GPUs?"""
