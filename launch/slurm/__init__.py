"""Writing, sizing and submitting SLURM jobs."""
