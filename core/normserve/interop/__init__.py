"""Importers and exporters for the files and objects of other tools."""
