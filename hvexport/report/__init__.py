"""Tables for the terminal, and reports in HTML, Markdown and CSV."""
