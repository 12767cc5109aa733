"""Comparisons train several recipes into one table, and train the epochs that they have in common only once."""
