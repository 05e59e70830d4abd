"""Running a stage: in a process of its own, within the time and memory that there is."""
