"""Parameter servers that differ in which workers they request updates from, and when they aggregate."""
