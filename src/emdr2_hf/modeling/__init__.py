"""The models, their configs and the objectives."""
