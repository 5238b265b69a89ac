"""The parts of the DecomposeR recipe."""
