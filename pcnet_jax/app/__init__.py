"""`pcnet label`: a browser app in which the user annotates a few images and gets suggestions for the others."""
