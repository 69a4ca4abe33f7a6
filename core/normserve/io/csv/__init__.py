"""Reads CSV with automatic dialect detection, and writes CSV."""
