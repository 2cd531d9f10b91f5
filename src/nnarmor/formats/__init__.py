"""Reading and writing models and images."""
