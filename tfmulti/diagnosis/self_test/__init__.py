"""`tfmulti test`: results and speed on this machine's GPUs."""
