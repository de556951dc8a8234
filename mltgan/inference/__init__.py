"""Trained models, ready to use: text-to-image generation, vision-language prediction and ONNX export."""
