"""Processes, threads and Ray: what a stage runs on."""
