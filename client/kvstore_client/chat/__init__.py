"""Chats as prompts."""
