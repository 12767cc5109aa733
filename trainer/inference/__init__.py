"""Using a trained model: loading it, predicting, and scoring it on a set."""
