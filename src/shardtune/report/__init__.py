"""`report.html`, from the files of a run. Imports no torch."""
