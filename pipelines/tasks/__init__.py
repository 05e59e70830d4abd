"""The Luigi tasks. They only connect the stages and record what became of each."""
