"""What a run leaves in the artifacts directory and on the terminal."""
