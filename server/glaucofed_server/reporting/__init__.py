"""CSV tables, figures and self-contained HTML reports. None of them contains a fundus image."""
