"""What has been computed before, and how to tell that it still holds."""
