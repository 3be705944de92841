"""Matching a network's BatchNorm statistics to a new site. docs/guides/new-site.md has the method."""
