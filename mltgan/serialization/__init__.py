"""Model files: the safetensors container, saving and loading, and path resolution."""
