"""Installers that download toolchains, libraries and browsers into the cache."""
