"""The data set, sampler, loader and losses of `train`, for use in someone else's training loop."""
