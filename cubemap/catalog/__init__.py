"""Find a source's scenes, and open their files."""
