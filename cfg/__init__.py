"""The built-in presets, installed as `mltgan.cfg`."""
