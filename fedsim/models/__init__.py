"""Models, as functions of one flat vector of parameters."""
