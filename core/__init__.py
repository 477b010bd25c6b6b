"""The functional core that every project shares. It knows no project."""
