"""Devices, mixed precision, memory, compilation, seeding and distributed collectives, independent of any model."""
