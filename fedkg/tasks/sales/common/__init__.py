"""Features and networks that both tracks use. They read one unit's rows and public state."""
