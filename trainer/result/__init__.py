"""Scores, reports, predictions and exports."""
