"""What every route stands behind: keys, limits, bodies, streaming and errors."""
