"""Recipes, presets and the lists that rebuild published tables. YAML only."""
