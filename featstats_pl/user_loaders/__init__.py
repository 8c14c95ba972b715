"""The user's own data module or loader, made to give each utterance once."""
