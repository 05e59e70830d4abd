"""The recipe `int8-integer`: programs without a float tensor, and their bit-exact simulation."""
