"""Every message between the server and a site, and its encoding."""
