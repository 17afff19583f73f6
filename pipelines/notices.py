"""What the user is told when an edit did less than was asked."""

NO_MASK = "No mask: nothing is painted, so the photo is unchanged. Paint over the object."
EMPTY_CUTOUT = "No mask: the cut-out is fully transparent, so the photo is unchanged."
INSERTED_OUTSIDE = "The object lands outside the photo, which is unchanged. Check x and y."
ZERO_MOVE = "The move is zero, so the photo is unchanged."
MOVED_OUTSIDE = "The object lands outside the photo, so it is only removed."
NO_EFFECT_MASK = "No mask: nothing is painted, so there are no effects to find. Paint over the object."
BACKGROUND_REPAINTED = "The mask covers the background, which was repainted. To repaint the object, invert the mask."
