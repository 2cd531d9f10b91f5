"""Certified training: settings, the images, the loss, checkpoints and the loop."""
