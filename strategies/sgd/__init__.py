"""Methods that train one model by gradient steps."""
