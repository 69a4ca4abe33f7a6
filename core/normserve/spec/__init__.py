"""Declares, parses and hashes the options of specs."""
