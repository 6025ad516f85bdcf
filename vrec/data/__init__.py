"""From a user's files to a catalogue and rows of (history, target)."""
