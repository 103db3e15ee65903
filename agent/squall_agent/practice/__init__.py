"""Practice (Pattnaik, 2021): an extra node that trains the A3C workers' convolutions to predict frame differences."""
