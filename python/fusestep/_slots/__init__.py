"""Private: the state that an update rule keeps for each parameter, as every front end describes it."""
