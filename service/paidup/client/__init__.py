"""A typed client for a backend. It imports only gRPC and the generated messages, and none of the server."""

from paidup.client import errors
from paidup.client.asynchronous import AsyncClient
from paidup.client.calls import Hold
from paidup.client.synchronous import Client

__all__ = ["AsyncClient", "Client", "Hold", "errors"]
