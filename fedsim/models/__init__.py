"""The built-in models, and building any model from its plug-in."""
