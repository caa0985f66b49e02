"""The store at work: gets, puts, writing behind, and jobs."""
