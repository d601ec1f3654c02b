"""The sandbox, the demo and local servers. The production image leaves this package out."""
