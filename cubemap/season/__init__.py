"""How accuracy grows through the season: the incremental classification of `cubemap season`."""
