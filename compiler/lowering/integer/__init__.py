"""Rules for programs without a float tensor."""
