"""Typed settings, and the parts that a recipe names."""
