"""The job file: its settings, and how it is read."""
