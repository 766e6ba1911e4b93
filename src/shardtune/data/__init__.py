"""From files to records, conversations, tokens and the plan of each step."""
