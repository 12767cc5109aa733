"""The stored format of a shard set, and reading images from it."""
