"""Which images each step trains on, and at which learning rate. Both follow from the seed and the step alone."""
