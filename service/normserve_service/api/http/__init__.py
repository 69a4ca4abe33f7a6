"""Bodies, media types, queries and problem details, shared by all HTTP interfaces."""
