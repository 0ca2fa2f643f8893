"""Recipes, and turning stored weights into layers. Both front ends load through here."""
