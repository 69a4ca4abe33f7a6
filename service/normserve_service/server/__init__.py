"""The HTTP server: uvicorn, its connections, the middleware and the application."""
