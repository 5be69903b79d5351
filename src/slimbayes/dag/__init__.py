"""`DAG`: the posterior over directed acyclic graphs."""
