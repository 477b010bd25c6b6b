"""The functional core that every project shares. Only `core.runs.load` ever imports a project."""
