"""Paths, globs and directories as sources of batches."""
