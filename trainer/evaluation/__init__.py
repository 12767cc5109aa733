"""Running a network over a split, and scoring its predictions."""
