"""Finding data files on the disk or on the Hub, and reading their records."""
