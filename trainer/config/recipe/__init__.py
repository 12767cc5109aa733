"""Resolving recipe files and overrides into validated stages."""
