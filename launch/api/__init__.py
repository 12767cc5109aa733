"""Train image classifiers on long-tailed data."""
