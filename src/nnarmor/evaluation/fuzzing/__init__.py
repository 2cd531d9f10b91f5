"""Searching small natural changes of images for wrong answers."""
