"""Models whose layers are also split over ranks."""
