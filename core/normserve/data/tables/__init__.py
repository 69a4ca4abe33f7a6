"""In-memory tables and records. pyarrow is slow to import, so it loads on first use."""
