"""Errors, logging, files, locks and the disk cache. Nothing in this package imports torch."""
