"""Errors, atomic files and locks, the terminal, and the machine's limits."""
