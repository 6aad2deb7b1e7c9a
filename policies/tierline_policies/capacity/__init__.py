"""CPU, GPU or API: the arithmetic of `tierline plan`."""
