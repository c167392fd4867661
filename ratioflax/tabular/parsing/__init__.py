"""Parsers of numbers, dates and summary rows in table cells."""
