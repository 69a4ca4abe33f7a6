"""Detectors for the patterns that known pipeline faults leave in inputs."""
