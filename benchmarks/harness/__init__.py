"""This package times contenders in graphs, checks their results, and writes the tables. Start with timing.py."""
