"""The library that multiplies: no HTTP, and no Ray. `tilemul.embedded` is its only public face."""
