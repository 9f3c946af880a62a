"""The parts of switch.py: labels, states, the probe, its neurons, their check and the report."""
