"""The commands. Each parses its options and prints; none imports torch until it runs."""
