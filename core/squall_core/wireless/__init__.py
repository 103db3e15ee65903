"""Wireless channel models: fading of digital packets, and analog over-the-air aggregation of updates."""
