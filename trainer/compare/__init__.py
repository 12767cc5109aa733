"""Comparisons of recipes, which train their common epochs once."""
