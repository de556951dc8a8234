"""Small building blocks that several models share."""
