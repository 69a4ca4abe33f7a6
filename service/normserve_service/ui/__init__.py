"""The server-rendered pages at /ui. They load no external resources."""
