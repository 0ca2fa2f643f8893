"""What the ops and the back ends share: the one protocol, and the arguments that cross it."""
