"""What each recipe trains: its options, row format, model class and objective. Importing one loads no torch."""
