"""Which processes train together: by TF_CONFIG, Open MPI or Slurm."""
