"""Pure passes that turn a graph into a plan. None of them needs a GPU."""
