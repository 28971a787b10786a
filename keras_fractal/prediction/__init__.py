"""Answers for new images: from Python, into a spreadsheet, or into folders."""
