"""Python environments, browsers and npm packages: their pins and installers."""
