"""What the SDK, the library and the service share. The other two import nothing else that is private."""
