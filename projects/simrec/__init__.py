"""SimREC and MCN: the box, and the mask, of the object that a phrase refers to."""
