"""Recipes, sampling, loading, models, objectives, the engine and results."""
