"""A model at a new site, and a dataset under audit, as arithmetic on features. Nothing here opens an image."""
