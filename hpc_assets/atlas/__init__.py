"""Neighbour graph, Leiden clusters and the vote that labels tiles."""
