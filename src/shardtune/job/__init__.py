"""What a job's ranks tell each other outside their collectives. It works before they have joined, and after a fault."""
