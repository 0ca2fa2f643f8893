"""The public ops. Each checks its arguments, then calls a `torch.library` op that picks the back end."""
