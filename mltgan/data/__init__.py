"""Dataset readers, validation, splits and batch loading."""
