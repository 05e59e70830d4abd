"""What the converter and a running bundle must compute alike. It needs no torch."""
