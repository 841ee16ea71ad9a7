"""How a worker gets the vectors of some units, on its CPU or its GPU."""
