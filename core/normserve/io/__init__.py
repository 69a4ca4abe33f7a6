"""Reads and writes data: codecs, table formats and file sources."""
