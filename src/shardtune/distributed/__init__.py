"""The ranks of a job, the backends that spread a model over them, and the memory that each needs."""
