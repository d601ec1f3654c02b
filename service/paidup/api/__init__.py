"""The gRPC and HTTP endpoints. No business rules."""
