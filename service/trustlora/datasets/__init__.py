"""Image datasets: folders and CSV listings, duplicates, corruptions and synthetic outliers."""
