"""Planning for programs without a float tensor."""
