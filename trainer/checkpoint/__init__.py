"""A run's folder holds its checkpoints and its settings, and they decide what is left to do when it resumes."""
