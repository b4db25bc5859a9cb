"""The scripts behind docs/figures.md. Run one from the repository's root: python -m benchmarks.FOLDER.NAME"""
