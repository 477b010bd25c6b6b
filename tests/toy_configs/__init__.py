"""The named configs of the toy project."""
