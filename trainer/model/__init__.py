"""Backbones, heads and the files they are stored in."""
