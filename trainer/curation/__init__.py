"""Improving a set with a trained model: finding wrong labels, and choosing what to label next."""
