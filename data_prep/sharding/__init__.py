"""Turning a catalog of images into a shard set."""
