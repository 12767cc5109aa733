"""Decoding, converting and hashing single images."""
