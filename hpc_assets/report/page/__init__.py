"""The study report as one HTML file."""
