"""What the convolution packages share. Shapes are in torch's order, with channels second."""
