"""Public datasets: their declarations, layout detection and downloads."""
