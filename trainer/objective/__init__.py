"""Losses, mixing and distillation, as numerators and denominators."""
