"""The cost of each component: measured locally, measured over SSH, or estimated for a board."""
