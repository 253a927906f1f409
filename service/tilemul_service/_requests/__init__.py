"""From operands and options to results, for routes and jobs alike. Nothing here knows HTTP."""
