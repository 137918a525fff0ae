"""Building blocks for the rules of several families."""
