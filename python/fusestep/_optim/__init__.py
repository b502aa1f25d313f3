"""Private: `fusestep.AdamW` and the stateless functions."""
