// Nothing to register.
