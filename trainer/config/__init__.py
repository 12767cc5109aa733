"""The typed settings of a run, and the recipe files that are resolved into them."""
