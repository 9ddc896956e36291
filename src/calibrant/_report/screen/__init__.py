"""The first screen: the answer, its tables, the notes that bear on it and the next step."""
