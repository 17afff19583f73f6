"""Networks, the weight format and the bundled weights."""
