"""The heat kernel and the quantities computed from it, by deterministic methods."""
