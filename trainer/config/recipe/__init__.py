"""Recipe files and overrides, resolved into checked stages."""
