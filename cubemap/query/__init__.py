"""Look into a stored cube, or plan one, without Ray."""
