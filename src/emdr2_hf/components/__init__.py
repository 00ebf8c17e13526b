"""The plug-ins: tensor functions that import no model."""
