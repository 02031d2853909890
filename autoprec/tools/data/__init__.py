"""The one place that reads users' data. Rows stream, and nothing here imports torch."""
