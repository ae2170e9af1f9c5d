"""Whole jobs, from a model and a data set to a trained file: whaam's command against PyTorch.

``race`` times a process from start to finish and finds its peak memory. ``training`` is the loop
that the PyTorch recipes share. Each other module is one task's recipe or its generated data, and
``bench/checks/test_TASK.py`` runs that task's race.
"""
