"""False alarms, changes found and what they cost."""
