"""Dividing images into train, val and test without leakage between them."""
