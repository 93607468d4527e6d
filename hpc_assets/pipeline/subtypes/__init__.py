"""From outlines and labels to subtype calls, and their analyses."""
