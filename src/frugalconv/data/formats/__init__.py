"""Decoders: one module for each file format."""
