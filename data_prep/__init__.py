"""Preparing data: converting images and labels into shard sets, and opening, checking and caching those sets."""
