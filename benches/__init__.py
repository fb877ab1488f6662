"""Benchmarks. `python -m benches` compares stores; `pytest benches` times single operations."""
