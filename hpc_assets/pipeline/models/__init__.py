"""The survival models: chosen, fitted, applied and explained."""
