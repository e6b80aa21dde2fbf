"""COGs, tables, the report, the STAC item and the viewer."""
