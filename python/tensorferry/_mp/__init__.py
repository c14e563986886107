"""Processes: `multiprocessing`'s pickles, queues and pools, the executor, and exits."""
