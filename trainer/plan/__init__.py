"""What is trained on at each step, and at which rate: pure functions of the seed and the step."""
