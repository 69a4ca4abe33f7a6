"""Clients for a normserve service: arrays in, arrays out, and the core's own errors."""

from normserve_client.calls import Description, Transformed
from normserve_client.clients import AsyncClient, Client
from normserve_client.following import AsyncFollower, Follower, Loaded

__all__ = [
    "AsyncClient",
    "AsyncFollower",
    "Client",
    "Description",
    "Follower",
    "Loaded",
    "Transformed",
]
