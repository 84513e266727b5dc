mdsdi_watches: []
