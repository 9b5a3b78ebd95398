"""Fleet sizing: the search for the cheapest set-up, and how it is shown."""
