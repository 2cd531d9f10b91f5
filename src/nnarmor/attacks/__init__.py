"""Making anomalies: one file an attack, and the camera faults."""
