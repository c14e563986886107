"""Device backends: writing one in Python, finding them, and the interface that they share."""
