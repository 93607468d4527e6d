"""Every figure. Matplotlib is imported only when one is drawn, so that listing them is cheap."""
