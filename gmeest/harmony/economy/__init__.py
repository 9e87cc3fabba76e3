"""Decisions under beliefs, and simulated economies of agents."""
