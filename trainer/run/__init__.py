"""A run's folder: its checkpoints, log and results."""
