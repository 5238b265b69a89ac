"""One file an algorithm. Each gives the trainer its batches and its loss."""
