"""What infinite networks are compared with, and the comparison."""
