"""Recipes for tiny models. Each module has a dict `RECIPES`, by `model_type`."""
