"""Readers that load a RawTable from a CSV, TSV, Parquet or .npz file, or from Python code."""
