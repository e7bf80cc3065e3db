"""All that knows tllib: its faults, its classifier contract and its scripts."""
