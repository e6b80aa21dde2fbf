"""Where the parcels lie, found by region merging or supplied, and sums inside them."""
