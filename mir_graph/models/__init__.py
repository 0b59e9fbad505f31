"""Model families: their configs, and the graphs of their steps."""
