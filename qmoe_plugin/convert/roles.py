"""Moved."""

from qmoe_plugin.checkpoint.roles import Role, role_of

__all__ = ["Role", "role_of"]
