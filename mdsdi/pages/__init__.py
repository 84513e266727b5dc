"""What every feature shows its results with: tables, HTML pages, and names that stay text."""
