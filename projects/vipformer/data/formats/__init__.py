"""Parsers of clouds and meshes. Each raises ValueError, or whatever its library does, for a damaged file."""
