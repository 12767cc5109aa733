"""The typed settings of a run, and the registry of components that a recipe can name."""
