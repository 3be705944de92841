"""The risk of the positive classes, as a clinical committee judges it."""
