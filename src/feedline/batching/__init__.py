"""Policies that say which rows form a step. They know nothing of epochs, cursors or states."""
