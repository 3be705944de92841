"""One network, a deep ensemble and six cheaper ways to members, side by side with their costs."""
