"""Each option declared once, and the ways in: flags, YAML and DeepSpeed settings. Imports no torch."""
