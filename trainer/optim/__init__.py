"""Optimisers, their state in checkpoints, and users' callbacks."""
