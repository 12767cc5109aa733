"""Stages that do not train."""
