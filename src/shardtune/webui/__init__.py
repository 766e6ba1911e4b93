"""The web form. It imports no torch: tools and training run as processes of their own."""
