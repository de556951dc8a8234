"""Vision-language (VL) models: ALBEF and MCB, with their training task and their metrics."""
