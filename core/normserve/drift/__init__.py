"""Detects drift between live inputs and the fitted data, and diagnoses its cause."""
