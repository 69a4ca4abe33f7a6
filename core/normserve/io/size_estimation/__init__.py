"""Estimates the decoded size of a table file before the memory is allocated."""
