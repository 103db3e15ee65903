"""The `proxy` node, a network emulator that delays, drops, duplicates and rate-limits messages."""
