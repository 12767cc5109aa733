"""A run's folder: its checkpoints, its identity, and what is left to do when it resumes."""
