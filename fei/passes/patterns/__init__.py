"""Pattern fusion: recovers layers that an exporter decomposed."""
