"""Draws a reference's own pixels over a masked surface, or fits it to the position of a masked object."""
