"""Models, data, oracles and test doubles that several test modules share."""
