"""`inspect`, `adapt`, `embed` and `data audit`: a model's features, held against a new site's."""
