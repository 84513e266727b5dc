"""What a run is: settings, specifications, identities and stored formats."""
