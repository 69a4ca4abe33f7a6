"""Data in memory: dtypes, layouts, tensors, tables, and an adapter for each container."""
