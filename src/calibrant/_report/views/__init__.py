"""The terminal, Markdown, LaTeX and HTML views, each of which lays out the same sections."""
