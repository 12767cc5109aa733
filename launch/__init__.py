"""The `longtail` command, and launching on several processes or on SLURM."""
