mdsdi_watches: []
mdsdi_recommendations: []
