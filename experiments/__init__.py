"""One question per file. Run each from the repository's root: python -m experiments.NAME"""
