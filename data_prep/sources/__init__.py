"""Readers for the sources of images and labels. Each reader returns a `Catalog`."""
