"""Merging models, for merge.py: linear and TIES, and HC-SMoE for mixtures of experts."""
