"""Readers for a folder or an archive of images."""
