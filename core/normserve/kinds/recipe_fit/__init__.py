"""Fits all the steps of a recipe in one pass over the data."""
