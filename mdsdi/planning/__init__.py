"""From params.yaml to the runs that it implies, their state and their cost."""
