"""Everything that touches Ray: starting it, finding workers, and handing them tiles."""
