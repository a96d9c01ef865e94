"""`tfmulti.Monitor`: what a run spends its time on."""
