"""Recurrent and convolutional layers on the token tree."""
