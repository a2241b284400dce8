"""From one file to pixels, and from many to a store: decoding, bit depth, copies."""
