"""`make bench`: mdsdi against the plain procedure, as ratios within one run."""
