"""Pretrained networks. This is the only package that loads pretrained weights, each with its input normalization."""
