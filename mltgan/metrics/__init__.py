"""Feature extraction for evaluation, and metrics as pure functions of tensors."""
