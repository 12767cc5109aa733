"""Checkpoints and the other files in a run's folder, which determine what is left to do when the run resumes."""
