"""Plans and progress, drawn for a terminal or a notebook."""
