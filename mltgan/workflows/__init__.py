"""One module per public function of the Python API."""
