"""Pipelines, as lists of the commands that a person would type."""
