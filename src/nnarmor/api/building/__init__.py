"""The parts of `build`. What a build with nothing to do needs is quick to import."""
