"""Makes a sound backup of what is left of a damaged store."""
