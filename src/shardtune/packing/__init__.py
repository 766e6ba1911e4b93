"""The plan of a step: which rows go to which rank and micro-batch. Pure functions, with no torch."""
