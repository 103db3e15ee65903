"""Parameter servers for uplinks other than the default one, which sends each update as a digital message."""
