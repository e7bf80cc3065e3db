"""Pages and figures. Nothing is computed here."""
