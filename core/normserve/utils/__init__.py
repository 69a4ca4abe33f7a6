"""Helpers for caches, messages, files and imports that do not depend on tensors."""
