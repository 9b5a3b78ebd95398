"""What a step costs, and virtual time: SimPy actors over the scheduler core."""
