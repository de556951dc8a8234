"""The config schema, presets and overrides. Nothing here imports torch."""
