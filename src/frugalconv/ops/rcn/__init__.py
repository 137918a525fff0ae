"""The RCN block: along each axis in turn, `x + batch_norm(depthwise 1-D convolution of x)`."""
