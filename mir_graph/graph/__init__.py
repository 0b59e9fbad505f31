"""The op graph: tensors, step variables, expressions over them, and the base of all ops."""
