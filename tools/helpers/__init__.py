"""Modules that the scripts in tools/ and the tests share."""
