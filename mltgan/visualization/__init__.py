"""Image grids, attention overlays and animations, and the result objects that render them."""
