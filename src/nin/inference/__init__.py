"""Using a trained model. Only `torch_engine` imports PyTorch."""
