"""GPUs that are not there: tensors carry the index of the one that they stand for."""
