"""The training loop, with one stage's steps, optimiser and hooks."""
