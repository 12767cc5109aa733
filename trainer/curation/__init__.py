"""Improving a set with a trained model, by finding wrong labels and choosing which images to label next."""
