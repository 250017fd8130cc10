"""What a method is built on: its two halves, the federation, and the node."""
