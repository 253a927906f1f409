"""Products that outlive their request, and the server's process too."""
