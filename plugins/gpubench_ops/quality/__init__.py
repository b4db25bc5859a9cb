"""The quality gate that every result passes on its way into the warehouse."""
