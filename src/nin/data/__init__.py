"""From a source to a uint8 store: decoding, readers, splits. Only `augment` imports PyTorch."""
