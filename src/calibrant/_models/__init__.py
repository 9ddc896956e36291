"""Models of whole outcomes, such as tables and n-grams, and how they are scored and fitted."""
