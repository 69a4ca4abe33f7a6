"""View models of the pages, independent of HTTP requests."""
