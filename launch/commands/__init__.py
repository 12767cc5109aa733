"""The commands. Each calls a Python function and prints the result; `generate.py` derives its options."""
