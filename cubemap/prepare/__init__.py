"""Turn observed passes into a regular series: orbit levels, speckle, LOESS and composites."""
