"""How work is run: the scheduler thread, a job, its progress and the model cache."""
