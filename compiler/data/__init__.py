"""Samples for calibration, evaluation and verification: readers, media, batches and metrics."""
