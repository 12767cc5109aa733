"""Readers for label tables. They parse the cells and work out what each column holds."""
