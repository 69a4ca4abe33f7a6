"""The HTTP service and the command line. Their routes and flags are public, and no module is."""
