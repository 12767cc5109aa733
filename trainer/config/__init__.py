"""From YAML and KEY=VALUE to a checked list of stages."""
