"""What a run tells its user: log lines, progress, metrics and provenance."""
