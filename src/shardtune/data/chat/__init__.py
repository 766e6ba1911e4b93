"""Conversations, chat templates, and the mask of trained tokens."""
