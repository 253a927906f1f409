"""Matrix files as people have them: recognised by content, and written by extension."""
