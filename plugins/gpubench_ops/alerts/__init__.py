"""Alerts: their lifecycle, wording and delivery."""
