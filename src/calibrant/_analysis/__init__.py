"""The statistics: mergeable summaries of scores, and the intervals, audits and verdicts drawn from them."""
