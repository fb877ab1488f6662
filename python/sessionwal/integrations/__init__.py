"""Adapters for agent frameworks. Each module needs its own extra, and imports only that."""
