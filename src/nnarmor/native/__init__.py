"""From a frozen model to C source, and from that to libraries and an executable."""
