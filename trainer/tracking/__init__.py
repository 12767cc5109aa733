"""A run's log, and the trackers that it reports to: TensorBoard, Weights & Biases and MLflow."""
