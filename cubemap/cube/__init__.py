"""Read, mask and mosaic scenes into the stored cube."""
