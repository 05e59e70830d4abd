"""Using a finished bundle: buckets, generation and fixing symbolic sizes."""
