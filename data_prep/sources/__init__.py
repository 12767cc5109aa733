"""Readers of the places images and labels come from. Each gives a `Catalog`."""
