"""Hydra's config groups. This file makes them part of the installed package."""
