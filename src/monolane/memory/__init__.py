"""What blocks remember of a sequence: its kinds and sizes, who holds which page or slot, and the prefix cache."""
