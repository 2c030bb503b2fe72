"""The HTTP server. Only `hotcold serve` imports it."""
