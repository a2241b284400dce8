"""What a model is asked: from logits to probabilities and decisions, and how those are scored. No PyTorch."""
