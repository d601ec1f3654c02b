"""How the service is doing: for /health, the metrics, the console and `paidup status`."""
