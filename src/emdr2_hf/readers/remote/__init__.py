"""How `EndpointReader` talks to a server."""
