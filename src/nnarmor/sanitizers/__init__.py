"""Runtime sanitizers: record normal behaviour, fit checks to it, and insert them into the model."""
