"""A simulated county to try cubemap on. Nothing in it was observed."""
