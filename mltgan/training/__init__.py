"""The training loop and its components. They depend on `TrainingTask`, and on no particular model."""
