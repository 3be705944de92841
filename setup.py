"""Entry point for tools that expect setup.py; the metadata is in pyproject.toml."""

from setuptools import setup

setup()
