"""The steps around the training loop: time budget, holdout, stages, final model, refit and results."""
