"""What the tests share that is particular to fusestep, on top of fusestep.testing."""
