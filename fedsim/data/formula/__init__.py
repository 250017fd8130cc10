"""`data.formula`, in R's spelling. It is read by the rules here, and never run as code."""
