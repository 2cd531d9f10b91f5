"""One function a command: load, call the parts below, save."""
