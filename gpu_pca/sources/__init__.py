"""Where rows live. A source knows nothing of devices or of PCA."""
