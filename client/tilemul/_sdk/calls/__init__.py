"""What each SDK method asks of the server, written once for `Client` and `AsyncClient`."""
