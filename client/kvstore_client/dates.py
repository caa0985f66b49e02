"""Regular expressions for dates as prompts write them. The caller says what may come before one."""

MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?\b"
DAY_AND_MONTH = rf"(?:{MONTH} {{1,2}}{_DAY}|{_DAY} (?:of )?{MONTH})"
"""In either order."""
YEAR_AFTER = r"(?:,? \d{4})"
NUMERIC_DATE = r"(?:\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./]\d\d?[./]\d{4})(?!\d)"
