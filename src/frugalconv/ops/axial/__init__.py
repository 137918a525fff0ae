"""Position-sensitive attention along lines, which are the rows or the columns of images.

- `projected` has shape (heads, head channels, length, lines). A head's channels are its query (a quarter),
  its key (a quarter) and its value (half).
- `table` holds the relative position embeddings, with shape (head channels, 2 * span - 1), starting at the
  most negative offset. Each position attends to `span` positions: the whole line, or a window around it
  that is shifted to stay inside the line.
- The output has shape (2, heads, value channels, length, lines): the attended values, then the attended
  value embeddings.
"""
