"""From arrays to an evaluation: its figures, their intervals, the audits of its promises, and its sentences."""
