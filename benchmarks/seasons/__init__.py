"""Fault detection and false alarm rates on real seasonal data."""
