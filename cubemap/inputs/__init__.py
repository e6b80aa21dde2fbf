"""Users' vectors, tables, rasters and class names."""
