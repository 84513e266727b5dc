"""`mdsdi compare`: its trials, its choice and its advice."""
