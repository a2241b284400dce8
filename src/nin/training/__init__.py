"""Recipes as data, and the one loop that follows them."""
