"""Models: tables, n-grams and calibrated models, and how they are scored and fitted."""
