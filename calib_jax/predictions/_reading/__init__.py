"""From files to `Predictions`. What a file does not prove is asked for."""
