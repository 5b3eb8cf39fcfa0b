"""The one way by which messages enter a topic, whichever protocol brought them."""
