"""The second part of the shift study: what helps at a new site that has images and no labels."""
