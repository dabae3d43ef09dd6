"""What the database knows of workers, and taking over from lost ones."""
