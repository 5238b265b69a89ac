"""Private: the chunk loop and the autograd functions behind the public ones in `rlkern.ops`."""
